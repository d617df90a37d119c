// A v0 scheduler. It runs two tasks on go_v0_executor, sends it a message, kills one task, and prints what it hears.
//
// Usage: go_v0_scheduler MASTER USER EXECUTOR PRINCIPAL SECRET
package main

import (
	"context"
	"fmt"
	"log"
	"net"
	"os"

	"github.com/mesos/mesos-go/api/v0/auth"
	"github.com/mesos/mesos-go/api/v0/auth/sasl"
	_ "github.com/mesos/mesos-go/api/v0/auth/sasl/mech/crammd5"
	mesos "github.com/mesos/mesos-go/api/v0/mesosproto"
	util "github.com/mesos/mesos-go/api/v0/mesosutil"
	"github.com/mesos/mesos-go/api/v0/scheduler"
)

type driver = scheduler.SchedulerDriver

type framework struct{ launched bool }

func (f *framework) ResourceOffers(d driver, offers []*mesos.Offer) {
	if f.launched {
		return
	}
	f.launched = true
	var tasks []*mesos.TaskInfo
	for _, name := range []string{"go", "stay"} {
		resources := []*mesos.Resource{util.NewScalarResource("cpus", 1), util.NewScalarResource("mem", 128)}
		task := util.NewTaskInfo(name, util.NewTaskID(name), offers[0].SlaveId, resources)
		task.Executor, task.Data = util.NewExecutorInfo(util.NewExecutorID("worker"), util.NewCommandInfo(os.Args[3])), []byte(name)
		tasks = append(tasks, task)
	}
	d.LaunchTasks([]*mesos.OfferID{offers[0].Id}, tasks, &mesos.Filters{})
}

func (*framework) StatusUpdate(d driver, status *mesos.TaskStatus) {
	fmt.Printf("%s %s %q\n", status.TaskId.GetValue(), status.GetState(), status.Data)
	switch status.GetState() {
	case mesos.TaskState_TASK_FINISHED:
		d.SendFrameworkMessage(util.NewExecutorID("worker"), status.SlaveId, "hello")
	case mesos.TaskState_TASK_KILLED:
		d.ReconcileTasks([]*mesos.TaskStatus{util.NewTaskStatus(util.NewTaskID("unknown"), mesos.TaskState_TASK_RUNNING)})
	case mesos.TaskState_TASK_LOST:
		go d.Stop(false)
	}
}

func (*framework) FrameworkMessage(d driver, _ *mesos.ExecutorID, _ *mesos.SlaveID, text string) {
	fmt.Println("message", text)
	d.KillTask(util.NewTaskID("stay"))
}

func (*framework) Registered(driver, *mesos.FrameworkID, *mesos.MasterInfo) {}
func (*framework) Reregistered(driver, *mesos.MasterInfo)                   {}
func (*framework) Disconnected(driver)                                      {}
func (*framework) OfferRescinded(driver, *mesos.OfferID)                    {}
func (*framework) SlaveLost(driver, *mesos.SlaveID)                         {}
func (*framework) ExecutorLost(driver, *mesos.ExecutorID, *mesos.SlaveID, int) {
	log.Fatal("the executor was lost")
}
func (*framework) Error(_ driver, text string) { log.Fatal(text) }

func main() {
	loopback := net.ParseIP("127.0.0.1")
	d, err := scheduler.NewMesosSchedulerDriver(scheduler.DriverConfig{
		Scheduler:        &framework{},
		Framework:        util.NewFrameworkInfo(os.Args[2], "go", nil),
		Master:           os.Args[1],
		Credential:       &mesos.Credential{Principal: &os.Args[4], Secret: &os.Args[5]},
		HostnameOverride: "localhost",
		BindingAddress:   loopback,
		WithAuthContext: func(ctx context.Context) context.Context {
			return sasl.WithBindingAddress(auth.WithLoginProvider(ctx, sasl.ProviderName), loopback)
		},
	})
	if err == nil {
		_, err = d.Run()
	}
	if err != nil {
		log.Fatal(err)
	}
}
