package install

import (
	"errors"
	"os"
	"path/filepath"
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/expect"
)

const cleatMark = "path\tgithub.com/cleatnet/cleat/cmd/cleat"

func directoryWith(t *testing.T, files map[string]string) *Directory {
	t.Helper()
	dir := t.TempDir()
	for name, content := range files {
		if err := os.WriteFile(filepath.Join(dir, name), []byte(content), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	return &Directory{Path: dir}
}

func TestRepairDoesNotUndoAnUpgradeThatIsBeingCopied(t *testing.T) {
	d := directoryWith(t, map[string]string{namesFile: "flannel", program: "old " + cleatMark, "flannel": "old " + cleatMark})
	path := filepath.Join(d.Path, program)
	file, err := os.Create(path)
	if err != nil {
		t.Fatal(err)
	}
	_, startErr := file.WriteString("new ")
	if _, err := d.Repair(); !errors.Is(err, ErrBeingWritten) {
		t.Errorf("the repair of half a program gives %v", err)
	}
	_, restErr := file.WriteString(cleatMark)
	closeErr := file.Close()
	_, repairErr := d.Repair()
	content, err := os.ReadFile(path)
	if err := errors.Join(startErr, restErr, closeErr, repairErr, err); err != nil {
		t.Fatal(err)
	}
	expect.Equal(t, "the program", string(content), "new "+cleatMark)
}

// install(1) writes a file that only its owner can read, and then sets the mode by name.
func TestRepairKeepsAnUnfinishedPluginExecutable(t *testing.T) {
	d := directoryWith(t, map[string]string{namesFile: "portmap", program: cleatMark, "portmap": "theirs"})
	_, repairErr := d.Repair()
	kept, err := os.Stat(filepath.Join(d.Path, KeptDir, "portmap"))
	if err := errors.Join(repairErr, err); err != nil {
		t.Fatal(err)
	}
	expect.Equal(t, "the kept plugin's mode", kept.Mode(), 0o755)
}
