package dist

import (
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/expect"
)

// Compiling for another system would take minutes. These are the packages through which Linux's own calls would come in.
func TestKubectlPluginNeedsNoLinux(t *testing.T) {
	t.Parallel()
	expect.Contains(t, sh(t, clone, `GOOS=windows go list -deps -f '{{.ImportPath}}' ./cmd/kubectl-cleat`),
		"internal/agentapi\n", "!netlink", "!x/sys/unix", "!internal/ledger")
}

func TestKrewManifest(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	// A stand-in spares packing 60 MB.
	out := sh(t, clone, `mkdir -p bin/windows-arm64; echo program >bin/windows-arm64/kubectl-cleat.exe
		scripts/krew.sh %s https://cleat.invalid/v1/ windows-arm64; cd %[1]s
		grep -q "sha256: \"$(sha256sum *.tar.gz | cut -d' ' -f1)\"" *.yaml; cat *.yaml; tar -tzf *.tar.gz`, dir)
	expect.Contains(t, out, "{os: windows, arch: arm64}", "uri: https://cleat.invalid/v1/kubectl-cleat-", "bin: kubectl-cleat.exe\nkubectl-cleat.exe")
}

func TestKubectlCompletion(t *testing.T) {
	t.Parallel()
	expect.Contains(t, sh(t, clone, "bin/kubectl_complete-cleat s; bin/kubectl_complete-cleat flows -o ''"), "status\t", "suggest\t", "svg\n")
}
