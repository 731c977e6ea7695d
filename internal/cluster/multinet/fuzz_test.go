package multinet

import (
	"bytes"
	"path/filepath"
	"strings"
	"testing"

	"github.com/cleatnet/cleat/internal/cni"
)

func FuzzParseWishes(f *testing.F) {
	f.Add("lan, other/storage@eth7")
	f.Add(`[{"name":"lan","namespace":"n","interface":"net1","ips":["10.0.0.1/24","fd00::1"],"mac":"02:00:00:00:00:01","default-route":["10.0.0.254"],
		"portMappings":[{"hostPort":1,"containerPort":2,"protocol":"UDP"}],"bandwidth":{"ingressRate":8},"cni-args":{"a":[1]},"infiniband-guid":"00:11:22:33:44:55:66:77"}]`)
	f.Fuzz(func(t *testing.T, text string) {
		selections, err := ParseSelections(NetworksAnnotation, text, "default")
		if err != nil {
			if cni.CodeOf(err) != cni.InvalidConfig || !strings.Contains(err.Error(), NetworksAnnotation) {
				t.Errorf("the refusal %q does not blame the annotation", err)
			}
			return
		}
		for _, selection := range selections {
			for _, name := range []string{selection.Name, selection.Namespace, "x" + selection.Interface} {
				if !filepath.IsLocal(name) || filepath.Base(name) != name {
					t.Errorf("%q could lead out of a directory", name)
				}
			}
		}
		if len(selections) == 0 {
			return
		}
		written := cni.JSON(selections)
		if again, err := ParseSelections(NetworksAnnotation, string(written), "another"); err != nil || !bytes.Equal(cni.JSON(again), written) {
			t.Errorf("%s is read as %s (%v)", written, cni.JSON(again), err)
		}
	})
}
