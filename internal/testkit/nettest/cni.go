package nettest

import (
	"bytes"
	"encoding/json"
	"fmt"
	"maps"
	"net/netip"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"time"
)

// Call holds what a runtime knows about one attachment.
type Call struct {
	ID, Netns, IfName string
	// Args is CNI_ARGS.
	Args string
	// Runtime is a JSON object of capability values. Each plugin gets those that it declares.
	Runtime string
	// Prev is the prevResult for the first plugin on ADD, and for all on other verbs.
	Prev json.RawMessage
	// Extra is a JSON object merged into each plugin's configuration, as a GC list is.
	Extra string
	// Kill, if set, ends one of the plugins early.
	Kill *Kill
}

// Call returns the plain call for the container's eth0.
func (c *Container) Call() Call { return Call{ID: c.ID, Netns: c.Path, IfName: "eth0"} }

// Publish returns the call with a TCP host port for each of ports, all to port 80.
func (c Call) Publish(ports ...int) Call {
	var list []byte
	for _, port := range ports {
		list = fmt.Appendf(list, `,{"hostPort":%d,"containerPort":80,"protocol":"tcp"}`, port)
	}
	c.Runtime = fmt.Sprintf(`{"portMappings":[%s]}`, bytes.TrimPrefix(list, []byte(",")))
	return c
}

// Result is the answer to ADD in versions 0.3.0 and later.
type Result struct {
	Raw        json.RawMessage `json:"-"`
	Interfaces []struct{ Name, Mac, Sandbox string }
	IPs        []struct {
		Address netip.Prefix
		Gateway netip.Addr
	}
}

// Addr returns the result's i-th address.
func (r Result) Addr(i int) string { return r.IPs[i].Address.Addr().String() }

// Error is a plugin's error answer.
type Error struct {
	Code         int
	Msg, Details string
}

func (e *Error) Error() string { return fmt.Sprintf("code %d: %s %s", e.Code, e.Msg, e.Details) }

// Command prepares one run of a plugin. Start it inside Do.
func (h *Host) Command(plugin, verb string, stdin []byte, call Call) *exec.Cmd {
	cmd := call.Kill.command(filepath.Join(h.BinDir, plugin))
	cmd.Stdin = bytes.NewReader(stdin)
	cmd.Env = append([]string{
		systemPath, "CNI_COMMAND=" + verb, "CNI_PATH=" + h.BinDir, "CNI_CONTAINERID=" + call.ID,
		"CNI_NETNS=" + call.Netns, "CNI_IFNAME=" + call.IfName, "CNI_ARGS=" + call.Args,
	}, h.Env...)
	return cmd
}

// Exec runs one plugin with stdin as given. A refusal comes back as *Error.
func (h *Host) Exec(plugin, verb string, stdin []byte, call Call) (out []byte, err error) {
	err = h.Do(func() error {
		out, err = answer(h.Command(plugin, verb, stdin, call))
		return err
	})
	return out, err
}

func answer(cmd *exec.Cmd) ([]byte, error) {
	var stdout, stderr bytes.Buffer
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	if err := cmd.Start(); err != nil {
		return nil, err
	}
	defer time.AfterFunc(commandTimeout, func() { _ = cmd.Process.Kill() }).Stop()
	if err := cmd.Wait(); err != nil {
		if refusal := new(Error); !Killed(err) && json.Unmarshal(stdout.Bytes(), refusal) == nil {
			return nil, refusal
		}
		return nil, fmt.Errorf("%s: %w: %s%s", cmd.Path, err, &stdout, &stderr)
	}
	return stdout.Bytes(), nil
}

type object = map[string]json.RawMessage

// Chain runs a configuration list as a runtime does: in order, DEL in
// reverse, and no further than the first error. It is safe for concurrent use.
// A CHECK that succeeds despite drift returns a *Drift.
func (h *Host) Chain(verb, conflist string, call Call) (result Result, err error) {
	err = h.Do(func() error {
		result, err = h.ChainHere(verb, conflist, call)
		return err
	})
	return result, err
}

// ChainHere is Chain for a caller that is already inside Do.
func (h *Host) ChainHere(verb, conflist string, call Call) (Result, error) {
	var list struct {
		Name, CNIVersion string
		Plugins          []object
	}
	if err := json.Unmarshal([]byte(conflist), &list); err != nil {
		return Result{}, fmt.Errorf("configuration list: %w", err)
	}
	if verb == "DEL" {
		slices.Reverse(list.Plugins)
	}
	start := time.Now()
	for _, conf := range list.Plugins {
		conf["name"] = []byte(strconv.Quote(list.Name))
		conf["cniVersion"] = []byte(strconv.Quote(list.CNIVersion))
		plugin, stdin, err := complete(conf, call)
		if err != nil {
			return Result{}, err
		}
		out, err := answer(h.Command(plugin, verb, stdin, call))
		if err != nil {
			return Result{}, fmt.Errorf("%s %s: %w", verb, plugin, err)
		}
		if verb == "ADD" {
			call.Prev = out
		}
	}
	if verb == "CHECK" {
		return Result{}, h.driftSince(start, call.ID)
	} else if verb != "ADD" {
		return Result{}, nil
	}
	result := Result{Raw: call.Prev}
	return result, json.Unmarshal(result.Raw, &result)
}

// complete adds to a plugin's object what the runtime knows.
func complete(conf object, call Call) (plugin string, stdin []byte, err error) {
	var runtimeConfig object
	var declared map[string]bool
	for _, part := range []struct {
		text []byte
		into any
	}{
		{conf["type"], &plugin}, {conf["capabilities"], &declared},
		{[]byte(call.Runtime), &runtimeConfig}, {[]byte(call.Extra), &conf},
	} {
		if len(part.text) == 0 {
			continue
		}
		if err := json.Unmarshal(part.text, part.into); err != nil {
			return "", nil, fmt.Errorf("decode %s: %w", part.text, err)
		}
	}
	maps.DeleteFunc(runtimeConfig, func(key string, _ json.RawMessage) bool { return !declared[key] })
	if len(runtimeConfig) > 0 {
		if conf["runtimeConfig"], err = json.Marshal(runtimeConfig); err != nil {
			return "", nil, err
		}
	}
	if call.Prev != nil {
		conf["prevResult"] = call.Prev
	}
	stdin, err = json.Marshal(conf)
	return plugin, stdin, err
}

// Add runs ADD and fails the test on an error.
func (h *Host) Add(conflist string, call Call) Result {
	h.t.Helper()
	result, err := h.Chain("ADD", conflist, call)
	if err != nil {
		h.t.Fatalf("%s: %v", call.ID, err)
	}
	return result
}

// Del runs DEL and fails the test on an error.
func (h *Host) Del(conflist string, call Call) {
	h.t.Helper()
	if _, err := h.Chain("DEL", conflist, call); err != nil {
		h.t.Fatalf("%s: %v", call.ID, err)
	}
}

// WithPlugins gives the host a plugin directory of its own, with these of the reference plugins.
func (h *Host) WithPlugins(reference ...string) {
	h.t.Helper()
	h.Cleat("install --bin-dir /var/lib/plugins")
	h.BinDir = "/var/lib/plugins"
	for _, name := range reference {
		h.Sh("ln -sf /usr/lib/cni/%s %s", name, h.BinDir)
	}
}

// Script adds a plugin that is a shell script, in place of any of that name.
func (h *Host) Script(name, body string) {
	h.t.Helper()
	h.Sh("rm -f %[1]s/%[2]s; cat >%[1]s/%[2]s <<'END'\n#!/bin/sh\n%[3]s\nEND\nchmod +x %[1]s/%[2]s", h.BinDir, name, body)
}
