package conflist

import (
	"testing"

	"github.com/containernetworking/cni/pkg/utils"
)

func FuzzNamesAgreeWithTheCNILibrary(f *testing.F) {
	for _, name := range []string{"", ".", "..", "a", "-a", "A_9.-", "a/b", "a:b", "a b", "é", "a\n", "fifteen-letters", "sixteen--letters"} {
		f.Add(name)
	}
	f.Fuzz(func(t *testing.T, name string) {
		if got, want := validName(name), utils.ValidateNetworkName(name) == nil; got != want {
			t.Errorf("validName(%q) = %t, want %t", name, got, want)
		}
		if got, want := validIfName(name), utils.ValidateInterfaceName(name) == nil; got != want {
			t.Errorf("validIfName(%q) = %t, want %t", name, got, want)
		}
	})
}
