package plugin

import (
	"bytes"

	"github.com/cleatnet/cleat/internal/ledger"
)

// Native runs one verb of the type "cleat" in this process, for a runtime that does not speak CNI.
// variables stand in for the environment, which is not read.
func Native(verb string, variables map[string]string, config []byte) ([]byte, error) {
	c := &call{plugin: "cleat", verb: verb, getenv: func(name string) string { return variables[name] }}
	out, err := c.run(bytes.NewReader(config))
	if err != nil {
		ledger.FromEnvironment().Log(ledger.Event{Kind: ledger.Failed, Plugin: c.plugin, Key: c.key, Pod: c.pod(), Detail: verb + ": " + err.Error()})
	}
	return out, err
}

// ValidateNative reports why ADD would refuse a configuration of that type. It changes nothing.
func ValidateNative(config []byte) error {
	c := &call{plugin: "cleat", verb: "STATUS", getenv: func(string) string { return "" }}
	if err := c.read(bytes.NewReader(config)); err != nil {
		return err
	}
	return c.prepare(new(native))
}
