// A v1 scheduler. It runs a task on go_v0_executor, and prints its updates.
//
// Usage: go_v1_scheduler MASTER USER EXECUTOR protobuf|json
package main

import (
	"context"
	"fmt"
	"log"
	"os"

	mesos "github.com/mesos/mesos-go/api/v1/lib"
	"github.com/mesos/mesos-go/api/v1/lib/encoding/codecs"
	"github.com/mesos/mesos-go/api/v1/lib/httpcli"
	"github.com/mesos/mesos-go/api/v1/lib/httpcli/httpsched"
	"github.com/mesos/mesos-go/api/v1/lib/resources"
	"github.com/mesos/mesos-go/api/v1/lib/scheduler"
	"github.com/mesos/mesos-go/api/v1/lib/scheduler/calls"
)

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func launch(offer mesos.Offer) *scheduler.Call {
	task := mesos.TaskInfo{
		Name:      "go",
		TaskID:    mesos.TaskID{Value: "go"},
		AgentID:   offer.AgentID,
		Resources: []mesos.Resource{resources.NewCPUs(1).Resource, resources.NewMemory(128).Resource},
		Executor: &mesos.ExecutorInfo{
			Type:       mesos.ExecutorInfo_CUSTOM,
			ExecutorID: mesos.ExecutorID{Value: "worker"},
			Command:    &mesos.CommandInfo{Value: &os.Args[3]},
		},
		Data: []byte("go"),
	}
	return calls.Accept(calls.OfferOperations{calls.OpLaunch(task)}.WithOffers(offer.ID))
}

func main() {
	codec := codecs.ByMediaType[codecs.MediaTypeProtobuf]
	if os.Args[4] == "json" {
		codec = codecs.ByMediaType[codecs.MediaTypeJSON]
	}
	caller := httpsched.NewCaller(httpcli.New(httpcli.Endpoint("http://"+os.Args[1]+"/api/v1/scheduler"), httpcli.Codec(codec)))
	stream, err := caller.Call(context.Background(), calls.Subscribe(&mesos.FrameworkInfo{User: os.Args[2], Name: "go"}))
	check(err)
	id, launched := "", false
	send := func(call *scheduler.Call) {
		check(calls.CallNoData(context.Background(), caller, call.With(calls.Framework(id))))
	}
	for {
		var event scheduler.Event
		check(stream.Decode(&event))
		switch event.GetType() {
		case scheduler.Event_SUBSCRIBED:
			id = event.Subscribed.FrameworkID.Value
		case scheduler.Event_OFFERS:
			if !launched {
				launched = true
				send(launch(event.Offers.Offers[0]))
			}
		case scheduler.Event_UPDATE:
			status := event.Update.Status
			fmt.Printf("%s %s %q\n", status.TaskID.Value, status.GetState(), status.Data)
			if status.UUID == nil {
				log.Fatal(status.GetMessage())
			}
			send(calls.Acknowledge(status.AgentID.Value, status.TaskID.Value, status.UUID))
			if status.GetState() != mesos.TASK_RUNNING {
				send(&scheduler.Call{Type: scheduler.Call_TEARDOWN})
				return
			}
		}
	}
}
