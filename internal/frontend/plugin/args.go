package plugin

import (
	"slices"
	"strings"

	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/ledger"
)

// arg returns a value of CNI_ARGS. The last repeat wins.
func (c *call) arg(key string) (value string) {
	for pair := range strings.SplitSeq(c.args, ";") {
		if text, ok := strings.CutPrefix(pair, key+"="); ok {
			value = text
		}
	}
	return value
}

// refuseUnknownArgs is for the plugins that read CNI_ARGS, where a misspelt key would go unnoticed. It accepts the
// keys of every plugin, since a whole chain gets the same CNI_ARGS.
func (c *call) refuseUnknownArgs() error {
	switch ignore := strings.ToLower(c.arg("IgnoreUnknown")); ignore {
	case "1", "true":
		return nil
	case "", "0", "false":
	default:
		return cni.InvalidEnvironment.Errorf("CNI_ARGS: IgnoreUnknown is %.40q; use 1 or 0", ignore)
	}
	for pair := range strings.SplitSeq(c.args, ";") {
		if key, _, _ := strings.Cut(pair, "="); !slices.Contains([]string{"", "IgnoreUnknown", "IP", "GATEWAY", "MAC"}, key) {
			return cni.InvalidEnvironment.Errorf("CNI_ARGS has the unknown key %.80q; add IgnoreUnknown=1 to pass it", key)
		}
	}
	return nil
}

func (c *call) pod() ledger.Pod {
	return ledger.Pod{Namespace: c.arg("K8S_POD_NAMESPACE"), Name: c.arg("K8S_POD_NAME"), UID: c.arg("K8S_POD_UID")}
}

func (c *call) argList() (args [][2]string) {
	for pair := range strings.SplitSeq(c.args, ";") {
		if key, value, _ := strings.Cut(pair, "="); key != "" {
			args = append(args, [2]string{key, value})
		}
	}
	return args
}
