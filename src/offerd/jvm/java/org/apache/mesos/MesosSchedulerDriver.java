package org.apache.mesos;

import static java.util.Collections.emptyList;
import static java.util.Collections.singleton;
import static java.util.Objects.requireNonNull;

import java.util.ArrayList;
import java.util.Collection;
import offerd.jvm.Driver;
import offerd.jvm.Frame;
import org.apache.mesos.Protos.*;

/** The scheduler driver, without libmesos. offerd/jvm/scheduler.py makes its calls, and sends it its events. */
public class MesosSchedulerDriver implements SchedulerDriver {
  private static final byte[] EMPTY_MESSAGE = {};

  private final Scheduler scheduler;
  private final boolean implicitAcknowledgements;
  private final Object[] settings;
  private final Driver driver;

  public MesosSchedulerDriver(Scheduler scheduler, FrameworkInfo framework, String master) {
    this(scheduler, framework, master, true);
  }

  public MesosSchedulerDriver(Scheduler scheduler, FrameworkInfo framework, String master, Credential credential) {
    this(scheduler, framework, master, true, credential);
  }

  public MesosSchedulerDriver(
      Scheduler scheduler, FrameworkInfo framework, String master, boolean implicitAcknowledgements) {
    this(scheduler, framework, emptyList(), master, implicitAcknowledgements);
  }

  public MesosSchedulerDriver(
      Scheduler scheduler, FrameworkInfo framework, String master, boolean implicitAcknowledgements,
      Credential credential) {
    this(scheduler, framework, emptyList(), master, implicitAcknowledgements, credential);
  }

  public MesosSchedulerDriver(
      Scheduler scheduler, FrameworkInfo framework, Collection<String> suppressedRoles, String master,
      boolean implicitAcknowledgements) {
    this(EMPTY_MESSAGE, scheduler, framework, suppressedRoles, master, implicitAcknowledgements);
  }

  public MesosSchedulerDriver(
      Scheduler scheduler, FrameworkInfo framework, Collection<String> suppressedRoles, String master,
      boolean implicitAcknowledgements, Credential credential) {
    this(credential, scheduler, framework, suppressedRoles, master, implicitAcknowledgements);
  }

  private MesosSchedulerDriver(
      Object credential, Scheduler scheduler, FrameworkInfo framework, Collection<String> suppressedRoles,
      String master, boolean implicitAcknowledgements) {
    this.scheduler = requireNonNull(scheduler, "scheduler");
    this.implicitAcknowledgements = implicitAcknowledgements;
    settings = new Object[] {
      requireNonNull(master, "master"),
      requireNonNull(credential, "credential"),
      requireNonNull(framework, "framework"),
      new ArrayList<>(requireNonNull(suppressedRoles, "suppressedRoles")),
    };
    driver = new Driver("scheduler", this::deliver, cause -> scheduler.error(this, cause));
  }

  public Status start() {
    return driver.start(settings);
  }

  public Status stop() {
    return stop(false);
  }

  public Status stop(boolean failover) {
    return driver.stop(failover);
  }

  public Status abort() {
    return driver.abort();
  }

  public Status join() {
    return driver.join();
  }

  public Status run() {
    return start() == Status.DRIVER_RUNNING ? join() : driver.status();
  }

  public Status requestResources(Collection<Request> requests) {
    return driver.call("requestResources", requests);
  }

  public Status launchTasks(OfferID offerId, Collection<TaskInfo> tasks) {
    return launchTasks(singleton(offerId), tasks);
  }

  public Status launchTasks(OfferID offerId, Collection<TaskInfo> tasks, Filters filters) {
    return launchTasks(singleton(offerId), tasks, filters);
  }

  public Status launchTasks(Collection<OfferID> offerIds, Collection<TaskInfo> tasks) {
    return driver.call("launchTasks", offerIds, tasks, EMPTY_MESSAGE);
  }

  public Status launchTasks(Collection<OfferID> offerIds, Collection<TaskInfo> tasks, Filters filters) {
    return driver.call("launchTasks", offerIds, tasks, filters);
  }

  // #if org.apache.mesos.Protos$Offer$Operation
  public Status acceptOffers(Collection<OfferID> offerIds, Collection<Offer.Operation> operations, Filters filters) {
    return driver.call("acceptOffers", offerIds, operations, filters);
  }
  // #endif

  public Status declineOffer(OfferID offerId) {
    return driver.call("declineOffer", offerId, EMPTY_MESSAGE);
  }

  public Status declineOffer(OfferID offerId, Filters filters) {
    return driver.call("declineOffer", offerId, filters);
  }

  public Status killTask(TaskID taskId) {
    return driver.call("killTask", taskId);
  }

  public Status reviveOffers() {
    return driver.call("reviveOffers", emptyList());
  }

  public Status reviveOffers(Collection<String> roles) {
    return roles.isEmpty() ? driver.status() : driver.call("reviveOffers", roles);
  }

  public Status suppressOffers() {
    return driver.call("suppressOffers", emptyList());
  }

  public Status suppressOffers(Collection<String> roles) {
    return roles.isEmpty() ? driver.status() : driver.call("suppressOffers", roles);
  }

  public Status acknowledgeStatusUpdate(TaskStatus status) {
    if (implicitAcknowledgements && driver.status() == Status.DRIVER_RUNNING) {
      throw new IllegalStateException(
          "This driver acknowledges updates itself. Construct it with implicitAcknowledgements set to false.");
    }
    return driver.call("acknowledgeStatusUpdate", status);
  }

  public Status sendFrameworkMessage(ExecutorID executorId, SlaveID slaveId, byte[] data) {
    return driver.call("sendFrameworkMessage", executorId, slaveId, data);
  }

  public Status reconcileTasks(Collection<TaskStatus> statuses) {
    return driver.call("reconcileTasks", statuses);
  }

  public Status updateFramework(FrameworkInfo framework, Collection<String> suppressedRoles) {
    return driver.call("updateFramework", framework, suppressedRoles, EMPTY_MESSAGE);
  }

  // #if org.apache.mesos.scheduler.Protos$OfferConstraints
  public Status updateFramework(
      FrameworkInfo framework, Collection<String> suppressedRoles,
      org.apache.mesos.scheduler.Protos.OfferConstraints constraints) {
    return driver.call("updateFramework", framework, suppressedRoles, constraints);
  }
  // #endif

  private void deliver(Frame event) {
    switch (event.name) {
      case "registered":
        scheduler.registered(this, event.message(FrameworkID.class), event.message(MasterInfo.class));
        break;
      case "reregistered":
        scheduler.reregistered(this, event.message(MasterInfo.class));
        break;
      case "disconnected":
        scheduler.disconnected(this);
        break;
      case "resourceOffers":
        scheduler.resourceOffers(this, event.messages(Offer.class));
        break;
      case "offerRescinded":
        scheduler.offerRescinded(this, event.message(OfferID.class));
        break;
      case "statusUpdate":
        TaskStatus status = event.message(TaskStatus.class);
        scheduler.statusUpdate(this, status);
        if (implicitAcknowledgements) { // The call is dropped if the callback has stopped or aborted the driver.
          driver.call("acknowledgeStatusUpdate", status);
        }
        break;
      case "frameworkMessage":
        scheduler.frameworkMessage(this, event.message(ExecutorID.class), event.message(SlaveID.class), event.bytes());
        break;
      case "slaveLost":
        scheduler.slaveLost(this, event.message(SlaveID.class));
        break;
      case "executorLost":
        scheduler.executorLost(this, event.message(ExecutorID.class), event.message(SlaveID.class), event.number());
        break;
      default:
        throw new IllegalStateException("Unknown event: " + event.name);
    }
  }
}
