import java.io.*;
import java.lang.reflect.*;
import java.net.Socket;
import java.util.*;
import java.util.stream.*;

/**
 * A scheduler or an executor that a test works by remote control: `Puppet Scheduler|Executor PORT`.
 *
 * <p>A line from the test is a method of the driver, or `new`, and its arguments. A line to the test is a callback and
 * its arguments, or `returned` or `thrown` and the outcome. A value is TYPE:BASE64, and a list is [VALUE,VALUE.
 */
public class Puppet {
  static PrintStream test;
  static volatile String throwIn = "", exitIn = "";

  public static void main(String[] arguments) throws Exception {
    Socket socket = new Socket("127.0.0.1", Integer.parseInt(arguments[1]));
    socket.setTcpNoDelay(true);
    test = new PrintStream(socket.getOutputStream(), true);
    Class<?> type = Class.forName("org.apache.mesos.Mesos" + arguments[0] + "Driver");
    Class<?>[] role = {Class.forName("org.apache.mesos." + arguments[0])};
    Object callbacks = Proxy.newProxyInstance(role[0].getClassLoader(), role, Puppet::report), driver = null;
    BufferedReader lines = new BufferedReader(new InputStreamReader(socket.getInputStream()));
    for (String line; (line = lines.readLine()) != null; ) {
      String[] words = line.split(" ");
      List<Object> values = new ArrayList<>();
      for (int at = 1; at < words.length; at++) values.add(decode(words[at]));
      try {
        Object result = "";
        if (words[0].equals("new")) {
          values.add(0, callbacks);
          driver = find(type.getConstructors(), type.getName(), values).newInstance(values.toArray());
        } else if (words[0].equals("throwIn")) {
          throwIn = (String) values.get(0);
        } else if (words[0].equals("exitIn")) {
          exitIn = (String) values.get(0);
        } else {
          result = find(type.getMethods(), words[0], values).invoke(driver, values.toArray());
        }
        test.println("returned " + encode(result.toString()));
      } catch (InvocationTargetException error) {
        test.println("thrown " + encode(error.getCause().toString()));
      }
    }
  }

  static Object report(Object self, Method callback, Object[] values) {
    String name = callback.getName();
    test.println(name + Arrays.stream(values).skip(1).map(it -> " " + encode(it)).collect(Collectors.joining()));
    if (name.equals(throwIn)) throw new IllegalStateException("thrown on purpose");
    if (name.equals(exitIn)) System.exit(3);
    return null;
  }

  static <T extends Executable> T find(T[] all, String name, List<Object> values) {
    return Arrays.stream(all)
        .filter(it -> it.getName().equals(name) && it.getParameterCount() == values.size())
        .filter(it -> IntStream.range(0, values.size()).allMatch(at -> takes(it.getParameterTypes()[at], values.get(at))))
        .findAny()
        .get();
  }

  static boolean takes(Class<?> type, Object value) {
    return (type == boolean.class ? Boolean.class : type).isInstance(value);
  }

  static Object decode(String word) throws Exception {
    if (word.startsWith("[")) {
      List<Object> items = new ArrayList<>();
      for (String item : word.substring(1).split(",")) if (!item.isEmpty()) items.add(decode(item));
      return items;
    }
    String type = word.substring(0, word.indexOf(':'));
    byte[] data = Base64.getDecoder().decode(word.substring(type.length() + 1));
    switch (type) {
      case "bytes": return data;
      case "str": return new String(data, "UTF-8");
      case "bool": return new String(data).equals("True");
      default: return Class.forName("org.apache.mesos." + type).getMethod("parseFrom", byte[].class).invoke(null, data);
    }
  }

  static String encode(Object value) {
    if (value instanceof List) return "[" + ((List<?>) value).stream().map(Puppet::encode).collect(Collectors.joining(","));
    try {
      boolean isText = value instanceof String || value instanceof Integer;
      byte[] data = value instanceof byte[] ? (byte[]) value
          : isText ? value.toString().getBytes("UTF-8") : (byte[]) value.getClass().getMethod("toByteArray").invoke(value);
      return value.getClass().getSimpleName() + ":" + Base64.getEncoder().encodeToString(data);
    } catch (IOException | ReflectiveOperationException error) {
      throw new IllegalStateException(error);
    }
  }
}
