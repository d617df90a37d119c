package offerd.jvm;

import java.io.IOException;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.Executor;
import java.util.concurrent.LinkedBlockingQueue;
import java.util.concurrent.ThreadPoolExecutor;
import java.util.concurrent.TimeUnit;
import java.util.function.Consumer;
import org.apache.mesos.Protos.Status;

/** What the two drivers share: their status, their child, and the thread that runs one callback at a time. */
public final class Driver {
  private static final long IDLE_MILLISECONDS = 20;

  private final String service;
  private final Consumer<Frame> onEvent;
  private final Consumer<String> onError;
  private final CompletableFuture<String> refusal = new CompletableFuture<>(); // Of the start. Null if there is none.
  private final CompletableFuture<Void> childEnded = new CompletableFuture<>();
  private final CompletableFuture<Void> flushed = new CompletableFuture<>();
  private final CompletableFuture<Void> joinable = new CompletableFuture<>();
  private final Executor callbacks =
      new ThreadPoolExecutor(0, 1, IDLE_MILLISECONDS, TimeUnit.MILLISECONDS, new LinkedBlockingQueue<>(), this::thread);
  private Status status = Status.DRIVER_NOT_STARTED;
  private Child child;

  public Driver(String service, Consumer<Frame> onEvent, Consumer<String> onError) {
    this.service = service;
    this.onEvent = onEvent;
    this.onError = onError;
  }

  public synchronized Status status() {
    return status;
  }

  /** Returns once the child has accepted the settings, which is before it has connected. */
  public Status start(Object... settings) {
    String cause;
    synchronized (this) {
      if (status != Status.DRIVER_NOT_STARTED) {
        return status;
      }
      try {
        child = new Child(service, this::receive, this::ended);
        child.send("start", settings);
      } catch (IOException error) {
        ended("Cannot start offerd's process: " + error.getMessage());
      }
      cause = refusal.join();
      status = cause == null ? Status.DRIVER_RUNNING : Status.DRIVER_ABORTED;
    }
    if (cause == null) {
      return Status.DRIVER_RUNNING;
    }
    joinable.complete(null);
    report(cause); // Outside the lock: the callback may exit, and wait for a shutdown hook that calls this driver.
    return Status.DRIVER_ABORTED;
  }

  public synchronized Status call(String name, Object... parts) {
    if (status == Status.DRIVER_RUNNING) {
      child.send(name, parts);
    }
    return status;
  }

  public synchronized Status abort() {
    if (status == Status.DRIVER_RUNNING) {
      child.send("abort");
      status = Status.DRIVER_ABORTED;
      releaseJoin();
    }
    return status;
  }

  /** Waits for the child, which takes a few seconds at most, so that a JVM that exits next loses no call. */
  public Status stop(Object... settings) {
    Status before;
    synchronized (this) {
      before = status;
      if (before != Status.DRIVER_RUNNING && before != Status.DRIVER_ABORTED) {
        return before;
      }
      status = Status.DRIVER_STOPPED;
      if (child != null) {
        child.send("stop", settings);
      }
    }
    childEnded.join();
    releaseJoin();
    return before == Status.DRIVER_ABORTED ? before : Status.DRIVER_STOPPED;
  }

  /** Waits, once, until the child has delivered the calls so far, also those that came before an abort or a stop. */
  public void flush() {
    synchronized (this) {
      if (child == null) {
        return;
      }
      child.send("flush");
    }
    CompletableFuture.anyOf(flushed, childEnded).join();
  }

  public Status join() {
    if (status() != Status.DRIVER_NOT_STARTED) {
      joinable.join();
    }
    return status();
  }

  /** As with libmesos, join returns only after the callback that is running. */
  private void releaseJoin() {
    callbacks.execute(() -> joinable.complete(null));
  }

  private void receive(Frame frame) {
    if (frame.name.equals("started")) {
      refusal.complete(null);
    } else if (frame.name.equals("flushed")) {
      flushed.complete(null);
    } else if (frame.name.equals("error")) {
      fail(frame.text());
    } else {
      whileRunning(() -> onEvent.accept(frame));
    }
  }

  private void ended(String cause) {
    childEnded.complete(null);
    fail(cause);
  }

  private void fail(String cause) {
    if (!refusal.complete(cause)) {
      whileRunning(() -> {
        abort();
        report(cause);
      });
    }
  }

  /** The cause is printed too, since many frameworks ignore their error callback. */
  private void report(String cause) {
    System.err.println("offerd " + service + " driver: " + cause);
    abortOnThrow(() -> onError.accept(cause));
  }

  private void whileRunning(Runnable callback) {
    callbacks.execute(() -> {
      if (status() == Status.DRIVER_RUNNING) {
        abortOnThrow(callback);
      }
    });
  }

  private void abortOnThrow(Runnable callback) {
    try {
      callback.run();
    } catch (Throwable thrown) {
      System.err.println("offerd " + service + " driver: aborting, since a callback has thrown:");
      thrown.printStackTrace();
      abort();
    }
  }

  /**
   * As with libmesos, a callback and the threads that it starts keep the JVM alive, and an idle driver does not. So the
   * thread is no daemon, and ends when it is idle.
   */
  private Thread thread(Runnable work) {
    Thread thread = new Thread(work, "offerd-" + service + "-callbacks");
    thread.setDaemon(false);
    return thread;
  }
}
