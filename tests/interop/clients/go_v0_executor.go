// A v0 executor. A task called "stay" runs until it is killed; any other finishes with its data in capitals.
package main

import (
	"bytes"
	"log"
	"net"

	"github.com/mesos/mesos-go/api/v0/executor"
	mesos "github.com/mesos/mesos-go/api/v0/mesosproto"
)

type worker struct{}

func report(driver executor.ExecutorDriver, id *mesos.TaskID, state mesos.TaskState, data []byte) {
	if _, err := driver.SendStatusUpdate(&mesos.TaskStatus{TaskId: id, State: &state, Data: data}); err != nil {
		log.Fatal(err)
	}
}

func (worker) LaunchTask(driver executor.ExecutorDriver, task *mesos.TaskInfo) {
	report(driver, task.TaskId, mesos.TaskState_TASK_RUNNING, nil)
	if task.GetName() != "stay" {
		report(driver, task.TaskId, mesos.TaskState_TASK_FINISHED, bytes.ToUpper(task.Data))
	}
}

func (worker) KillTask(driver executor.ExecutorDriver, id *mesos.TaskID) {
	report(driver, id, mesos.TaskState_TASK_KILLED, nil)
}

func (worker) FrameworkMessage(driver executor.ExecutorDriver, text string) {
	driver.SendFrameworkMessage(text)
}

func (worker) Registered(executor.ExecutorDriver, *mesos.ExecutorInfo, *mesos.FrameworkInfo, *mesos.SlaveInfo) {
}
func (worker) Reregistered(executor.ExecutorDriver, *mesos.SlaveInfo) {}
func (worker) Disconnected(executor.ExecutorDriver)                   {}
func (worker) Shutdown(executor.ExecutorDriver)                       {}
func (worker) Error(_ executor.ExecutorDriver, text string)           { log.Fatal(text) }

func main() {
	driver, err := executor.NewMesosExecutorDriver(executor.DriverConfig{
		Executor: worker{}, HostnameOverride: "localhost", BindingAddress: net.ParseIP("127.0.0.1"),
	})
	if err == nil {
		_, err = driver.Run()
	}
	if err != nil {
		log.Fatal(err)
	}
}
