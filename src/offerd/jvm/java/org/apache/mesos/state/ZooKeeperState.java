package org.apache.mesos.state;

// #if org.apache.mesos.state.AbstractState
import static java.util.Objects.requireNonNull;

import java.io.IOException;
import java.util.ArrayList;
import java.util.Iterator;
import java.util.List;
import java.util.Queue;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ConcurrentLinkedQueue;
import java.util.concurrent.Future;
import java.util.concurrent.TimeUnit;
import java.util.function.Function;
import offerd.jvm.Child;
import offerd.jvm.Frame;

/**
 * A framework's variables in ZooKeeper. offerd/jvm/state.py does the work.
 *
 * <p>AbstractState and Variable are the Mesos jar's own. Each of their methods that needs libmesos is overridden here.
 */
public class ZooKeeperState extends AbstractState {
  private final Object[] settings;
  private Requests requests;

  public ZooKeeperState(String servers, long timeout, TimeUnit unit, String znode) {
    this(servers, timeout, unit, znode, "", new byte[0]);
  }

  public ZooKeeperState(String servers, long timeout, TimeUnit unit, String znode, String scheme, byte[] credentials) {
    boolean hasLogin = scheme != null && credentials != null;
    settings = new Object[] {
      requireNonNull(servers, "servers"),
      requireNonNull(znode, "znode"),
      unit.toMillis(timeout),
      hasLogin ? scheme : "",
      hasLogin ? credentials.clone() : "",
    };
  }

  @Override
  public Future<Variable> fetch(String name) {
    return ask(answer -> new Entry(name, answer.bytes(), answer.bytes()), "fetch", requireNonNull(name, "name"));
  }

  @Override
  public Future<Variable> store(Variable variable) {
    Entry entry = (Entry) variable;
    Function<Frame, Variable> stored = answer -> {
      byte[] uuid = answer.bytes();
      return uuid.length == 0 ? null : new Entry(entry.name, uuid, entry.value);
    };
    return ask(stored, "store", entry.name, entry.uuid, entry.value);
  }

  @Override
  public Future<Boolean> expunge(Variable variable) {
    Entry entry = (Entry) variable;
    return ask(answer -> answer.number() == 1, "expunge", entry.name, entry.uuid);
  }

  @Override
  public Future<Iterator<String>> names() {
    return ask(ZooKeeperState::namesIn, "names");
  }

  /** State has no close(), so the child ends with this object, as libmesos's session does. */
  @Override
  protected synchronized void finalize() {
    if (requests != null) {
      requests.closeWhenAnswered();
    }
  }

  /** A child that has ended is replaced, since it held nothing. */
  private synchronized <T> Future<T> ask(Function<Frame, T> read, String name, Object... parts) {
    CompletableFuture<Frame> answer = new CompletableFuture<>();
    try {
      if (requests == null || requests.hasEnded()) {
        requests = new Requests(settings);
      }
      requests.send(answer, name, parts);
    } catch (IOException error) {
      answer.completeExceptionally(error);
    }
    return answer.thenApply(read);
  }

  private static Iterator<String> namesIn(Frame answer) {
    List<String> names = new ArrayList<>();
    for (int left = answer.number(); left > 0; left--) {
      names.add(answer.text());
    }
    return names.iterator();
  }

  /** One child, and the requests that it has yet to answer. It answers them in order. */
  private static final class Requests {
    private final Queue<CompletableFuture<Frame>> waiting = new ConcurrentLinkedQueue<>();
    private final Child child;
    private CompletableFuture<Frame> last;
    private volatile String endCause;

    Requests(Object[] settings) throws IOException {
      child = new Child("state", this::receive, this::end);
      child.send("settings", settings);
    }

    boolean hasEnded() {
      return endCause != null;
    }

    void send(CompletableFuture<Frame> answer, String name, Object[] parts) {
      waiting.add(last = answer);
      child.send(name, parts);
      if (hasEnded()) {
        end(endCause);
      }
    }

    void closeWhenAnswered() {
      last.whenComplete((answer, error) -> child.close());
    }

    private void receive(Frame frame) {
      if (frame.name.equals("done")) {
        waiting.remove().complete(frame);
      } else if (frame.name.equals("failed")) {
        waiting.remove().completeExceptionally(new IOException(frame.text()));
      } else {
        end(frame.text());
      }
    }

    private void end(String cause) {
      if (!hasEnded()) {
        endCause = cause;
      }
      for (CompletableFuture<Frame> answer; (answer = waiting.poll()) != null; ) {
        answer.completeExceptionally(new IOException(endCause));
      }
    }
  }

  private static final class Entry extends Variable {
    final String name;
    final byte[] uuid, value;

    Entry(String name, byte[] uuid, byte[] value) {
      this.name = name;
      this.uuid = uuid;
      this.value = value;
    }

    @Override
    public byte[] value() {
      return value.clone();
    }

    @Override
    public Variable mutate(byte[] value) {
      return new Entry(name, uuid, value.clone());
    }

    @Override
    protected void finalize() {}
  }
}
// #endif
