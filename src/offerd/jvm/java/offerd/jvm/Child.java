package offerd.jvm;

import java.io.DataInputStream;
import java.io.File;
import java.io.IOException;
import java.io.OutputStream;
import java.util.function.Consumer;

/** A Python process that serves one object of this JVM. It ends when its input does, so it never outlives the JVM. */
public final class Child {
  /**
   * Moves the channel to descriptors 3 and 4 before Python starts, so that nothing it prints can get into a frame.
   * Signals to the process group are ignored, since the JVM's shutdown hooks may still need the child.
   */
  private static final String LAUNCHER = "trap '' HUP INT QUIT TERM; exec \"$@\" 3<&0 4>&1 </dev/null >&2";

  private final String python = findPython();
  private final Process process;
  private final OutputStream output;

  /** Both callbacks run on a daemon thread. onEnd comes last, with a sentence for an end that was not asked for. */
  public Child(String service, Consumer<Frame> onFrame, Consumer<String> onEnd) throws IOException {
    String[] command = {"/bin/sh", "-c", LAUNCHER, "sh", python, "-P", "-m", "offerd.jvm", service, Build.PROTOCOL};
    process = new ProcessBuilder(command).redirectError(ProcessBuilder.Redirect.INHERIT).start();
    output = process.getOutputStream();
    Thread reader = new Thread(() -> read(onFrame, onEnd), "offerd-" + service + "-reader");
    reader.setDaemon(true);
    reader.start();
  }

  public void send(String name, Object... parts) {
    byte[] frame = Frame.encode(name, parts);
    synchronized (output) {
      try {
        output.write(frame);
        output.flush();
      } catch (IOException ended) {
        // The reader reports it.
      }
    }
  }

  /** The child finishes what it has been sent, and ends. */
  public void close() {
    synchronized (output) {
      try {
        output.close();
      } catch (IOException ended) {
        // The reader reports it.
      }
    }
  }

  private void read(Consumer<Frame> onFrame, Consumer<String> onEnd) {
    boolean hasAnswered = false;
    try (DataInputStream input = new DataInputStream(process.getInputStream())) {
      while (true) {
        onFrame.accept(new Frame(input));
        hasAnswered = true;
      }
    } catch (IOException ended) {
      // Its exit is the only way in which a child closes the channel.
    } finally {
      close();
      String remedy = hasAnswered ? "" : " Set OFFERD_PYTHON to a Python that has offerd installed.";
      onEnd.accept("offerd's process, " + python + " -m offerd.jvm, has ended. Its stderr is this JVM's." + remedy);
    }
  }

  /** The classes may have been built on another machine, where offerd is installed in another place. */
  private static String findPython() throws IOException {
    String named = System.getenv("OFFERD_PYTHON");
    if (named != null && !named.isEmpty()) {
      return named;
    }
    if (new File(Build.PYTHON).canExecute()) {
      return Build.PYTHON;
    }
    for (String folder : System.getenv().getOrDefault("PATH", "").split(":")) {
      File command = new File(folder, "offerd");
      File beside = new File(command.getCanonicalFile().getParentFile(), "python3");
      if (command.canExecute() && beside.canExecute()) {
        return beside.getPath();
      }
    }
    return "python3";
  }
}
