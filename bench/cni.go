package main

import (
	"encoding/json"
	"fmt"
	"maps"
	"slices"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

// object is a JSON object on its way to a plugin.
type object = map[string]any

// chain is the plugins of a CNI configuration list. It has its own loop, not
// nettest's, so that a runner sees each process and nothing between them.
type chain []object

var (
	bridgeChain = chain{
		{
			"type": "bridge", "bridge": bridge, "isGateway": true, "ipMasq": true, "hairpinMode": true,
			"ipam": object{
				"type":   "host-local",
				"ranges": [][]object{{{"subnet": subnet}}},
				"routes": []object{{"dst": "0.0.0.0/0"}},
			},
		},
		{"type": "portmap", "capabilities": object{"portMappings": true}},
	}
	iptablesChain = chain{with(bridgeChain[0], "ipMasqBackend", "iptables"), with(bridgeChain[1], "backend", "iptables")}
	nativeChain   = chain{
		{"type": "cleat", "subnets": []string{subnet.String()}, "capabilities": object{"portMappings": true}},
	}
)

func with(plugin object, key, value string) object {
	plugin = maps.Clone(plugin)
	plugin[key] = value
	return plugin
}

func (c chain) call(h *nettest.Host, v verb, p *pod, run runner) error {
	plugins := slices.Clone(c)
	if v == del {
		slices.Reverse(plugins)
	}
	for _, plugin := range plugins {
		conf := object{"cniVersion": "1.0.0", "name": network}
		maps.Copy(conf, plugin)
		if plugin["capabilities"] != nil {
			conf["runtimeConfig"] = object{"portMappings": p.ports}
		}
		if p.result != nil {
			conf["prevResult"] = json.RawMessage(p.result)
		}
		stdin, err := json.Marshal(conf)
		if err != nil {
			return fmt.Errorf("encode the configuration: %w", err)
		}
		out, err := output(h.Command(fmt.Sprint(plugin["type"]), string(v), stdin, p.Call()), run)
		if err != nil {
			return err
		}
		if v == add {
			p.result = out
		}
	}
	return nil
}
