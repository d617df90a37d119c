package offerd.jvm;

import java.io.ByteArrayOutputStream;
import java.io.DataInputStream;
import java.io.IOException;
import java.nio.ByteBuffer;
import java.nio.charset.StandardCharsets;
import java.util.ArrayList;
import java.util.Collection;
import java.util.List;

/**
 * One message between the JVM and its child. offerd/jvm/channel.py describes the format.
 *
 * <p>Protobuf is reached by reflection, since a framework may have moved it into a package of its own.
 */
public final class Frame {
  public final String name;
  private final ByteBuffer parts;

  Frame(DataInputStream input) throws IOException {
    byte[] body = new byte[input.readInt()];
    input.readFully(body);
    parts = ByteBuffer.wrap(body);
    name = text();
  }

  /** Takes the next part, as do the other readers. */
  public byte[] bytes() {
    byte[] part = new byte[parts.getInt()];
    parts.get(part);
    return part;
  }

  public String text() {
    return new String(bytes(), StandardCharsets.UTF_8);
  }

  public int number() {
    return Integer.parseInt(text());
  }

  public <T> T message(Class<T> type) {
    try {
      return type.cast(type.getMethod("parseFrom", byte[].class).invoke(null, (Object) bytes()));
    } catch (ReflectiveOperationException error) {
      throw new IllegalStateException("This Mesos jar cannot read a " + type.getSimpleName(), error);
    }
  }

  /** Takes all the parts that are left. */
  public <T> List<T> messages(Class<T> type) {
    List<T> messages = new ArrayList<>();
    while (parts.hasRemaining()) {
      messages.add(message(type));
    }
    return messages;
  }

  /** A part is a byte array, a string, a number, a boolean, a protobuf message, or a collection of those. */
  static byte[] encode(String name, Object... parts) {
    ByteArrayOutputStream body = new ByteArrayOutputStream();
    append(body, name);
    for (Object part : parts) {
      append(body, part);
    }
    return sized(body.toByteArray());
  }

  private static void append(ByteArrayOutputStream body, Object part) {
    if (part instanceof Collection) {
      Object[] items = ((Collection<?>) part).toArray();
      append(body, items.length);
      for (Object item : items) {
        append(body, item);
      }
    } else {
      byte[] bytes = sized(bytesOf(part));
      body.write(bytes, 0, bytes.length);
    }
  }

  private static byte[] bytesOf(Object part) {
    if (part instanceof byte[]) {
      return (byte[]) part;
    }
    if (part instanceof String || part instanceof Number || part instanceof Boolean) {
      return part.toString().getBytes(StandardCharsets.UTF_8);
    }
    try {
      return (byte[]) part.getClass().getMethod("toByteArray").invoke(part);
    } catch (ReflectiveOperationException error) {
      throw new IllegalArgumentException("Not a protobuf message: " + part.getClass().getName(), error);
    }
  }

  private static byte[] sized(byte[] bytes) {
    return ByteBuffer.allocate(Integer.BYTES + bytes.length).putInt(bytes.length).put(bytes).array();
  }
}
