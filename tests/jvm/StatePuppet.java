import java.io.*;
import java.util.*;
import java.util.concurrent.*;
import org.apache.mesos.state.*;

/**
 * States that a test works by remote control. A line of stdin is a request and its arguments, each in Base64.
 *
 * <p>Each is answered by a line of the same form. States, variables and futures are named by their numbers.
 */
public class StatePuppet {
  static final List<Object> known = new ArrayList<>();

  public static void main(String[] arguments) throws Exception {
    BufferedReader lines = new BufferedReader(new InputStreamReader(System.in));
    for (String line; (line = lines.readLine()) != null; ) {
      String[] words = line.split(" ", -1);
      byte[][] data = Arrays.stream(words).map(Base64.getDecoder()::decode).toArray(byte[][]::new);
      try {
        System.out.println("returned " + encode(act(data)));
      } catch (ExecutionException | TimeoutException error) {
        System.out.println("thrown " + encode(error.toString()));
      }
    }
  }

  static Object act(byte[][] data) throws Exception {
    String[] texts = new String[data.length];
    for (int at = 0; at < data.length; at++) texts[at] = new String(data[at], "UTF-8");
    if (texts[0].equals("new")) {
      return texts.length == 3 ? new ZooKeeperState(texts[1], 1, TimeUnit.SECONDS, texts[2])
          : new ZooKeeperState(texts[1], 1, TimeUnit.SECONDS, texts[2], texts[3], data[4]);
    }
    Object it = known.get(Integer.parseInt(texts[1]));
    switch (texts[0]) {
      case "fetch": return ((State) it).fetch(texts[2]);
      case "store": return ((State) it).store((Variable) known.get(Integer.parseInt(texts[2])));
      case "expunge": return ((State) it).expunge((Variable) known.get(Integer.parseInt(texts[2])));
      case "names": return ((State) it).names();
      case "value": return ((Variable) it).value();
      case "mutate": return ((Variable) it).mutate(data[2]);
      case "get": return ((Future<?>) it).get(Long.parseLong(texts[2]), TimeUnit.MILLISECONDS);
      default: // "forget"
        known.set(Integer.parseInt(texts[1]), it = null);
        System.gc();
        return null;
    }
  }

  static String encode(Object value) throws IOException {
    if (value instanceof Iterator) {
      StringJoiner names = new StringJoiner(",");
      ((Iterator<?>) value).forEachRemaining(it -> names.add((String) it));
      value = names;
    } else if (value instanceof State || value instanceof Variable || value instanceof Future) {
      known.add(value);
      value = known.size() - 1;
    }
    byte[] data = value instanceof byte[] ? (byte[]) value : String.valueOf(value).getBytes("UTF-8");
    return Base64.getEncoder().encodeToString(data);
  }
}
