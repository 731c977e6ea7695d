package kube

import (
	"cmp"
	"context"
	"strings"
	"time"
)

// Reference names the object that an event is about.
type Reference struct {
	APIVersion string `json:"apiVersion"`
	Kind       string `json:"kind"`
	Namespace  string `json:"namespace,omitempty"`
	Name       string `json:"name"`
	UID        string `json:"uid"`
}

// Event is something that `kubectl describe` shows for an object.
type Event struct {
	// Name is optional. Of several events with one name, the server keeps only the first.
	Name            string
	About           Reference
	Warning         bool
	Reason, Message string
}

// Post creates an event from a node's agent.
func (c *Client) Post(ctx context.Context, event Event, node string) error {
	const longest = 1024
	var object struct {
		Metadata struct {
			Name         string `json:"name,omitempty"`
			GenerateName string `json:"generateName,omitempty"`
		} `json:"metadata"`
		About  Reference `json:"involvedObject"`
		Source struct {
			Component string `json:"component"`
			Host      string `json:"host"`
		} `json:"source"`
		Type    string `json:"type"`
		Reason  string `json:"reason"`
		Message string `json:"message"`
		First   string `json:"firstTimestamp"`
		Last    string `json:"lastTimestamp"`
		Count   int    `json:"count"`
	}
	if object.Metadata.Name = event.Name; event.Name == "" {
		object.Metadata.GenerateName = event.About.Name + "-"
	}
	if object.Type = "Normal"; event.Warning {
		object.Type = "Warning"
	}
	now := time.Now().UTC().Format(time.RFC3339)
	object.About, object.Source.Component, object.Source.Host = event.About, "cleat", node
	object.Reason, object.Message = event.Reason, strings.ToValidUTF8(event.Message[:min(len(event.Message), longest)], "")
	object.First, object.Last, object.Count = now, now, 1
	// Events about cluster-wide objects belong in the namespace "default".
	return c.Create(ctx, Path("api/v1", cmp.Or(event.About.Namespace, "default"), "events", ""), object)
}
