package org.apache.mesos;

import static java.util.Objects.requireNonNull;

import java.io.IOException;
import offerd.jvm.Driver;
import offerd.jvm.Frame;
import org.apache.mesos.Protos.*;

/** The executor driver, without libmesos. offerd/jvm/executor.py makes its calls, and sends it its events. */
public class MesosExecutorDriver implements ExecutorDriver {
  private final Executor executor;
  private final Driver driver;

  public MesosExecutorDriver(Executor executor) {
    this.executor = requireNonNull(executor, "executor");
    driver = new Driver("executor", this::deliver, cause -> executor.error(this, cause));
    // Many executors exit right after their last update, and the agent then kills the child with the container.
    Runtime.getRuntime().addShutdownHook(new Thread(driver::flush, "offerd-executor-flush"));
  }

  public Status start() {
    return driver.start();
  }

  public Status stop() {
    return driver.stop();
  }

  public Status abort() {
    return driver.abort();
  }

  /** As with libmesos, this driver waits only while it runs. So a callback may stop it, and then join it. */
  public Status join() {
    return driver.status() == Status.DRIVER_RUNNING ? driver.join() : driver.status();
  }

  public Status run() {
    return start() == Status.DRIVER_RUNNING ? driver.join() : driver.status();
  }

  public Status sendStatusUpdate(TaskStatus status) {
    return driver.call("sendStatusUpdate", status);
  }

  public Status sendFrameworkMessage(byte[] data) {
    return driver.call("sendFrameworkMessage", data);
  }

  private void deliver(Frame event) {
    switch (event.name) {
      case "registered":
        executor.registered(
            this, event.message(ExecutorInfo.class), event.message(FrameworkInfo.class),
            event.message(SlaveInfo.class));
        break;
      case "reregistered":
        executor.reregistered(this, event.message(SlaveInfo.class));
        break;
      case "launchTask":
        executor.launchTask(this, event.message(TaskInfo.class));
        break;
      case "killTask":
        executor.killTask(this, event.message(TaskID.class));
        break;
      case "frameworkMessage":
        executor.frameworkMessage(this, event.bytes());
        break;
      case "shutdown":
        killProcessGroupAfter(event.number());
        executor.shutdown(this);
        break;
      default:
        throw new IllegalStateException("Unknown event: " + event.name);
    }
  }

  /** Executors count on libmesos to end them and their children after the grace period, even if the agent is gone. */
  private static void killProcessGroupAfter(int milliseconds) {
    Thread killer = new Thread(() -> {
      try {
        Thread.sleep(milliseconds);
        new ProcessBuilder("/bin/sh", "-c", "kill -KILL 0").start().waitFor();
      } catch (IOException | InterruptedException error) {
        error.printStackTrace();
      }
      Runtime.getRuntime().halt(1);
    }, "offerd-executor-shutdown");
    killer.setDaemon(true);
    killer.start();
  }
}
