package main

import (
	"bytes"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"github.com/google/go-containerregistry/pkg/v1/validate"
)

const reference = "cleat.invalid/cleat:1"

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func staticProgram(t *testing.T) string {
	t.Helper()
	dir := t.TempDir()
	if err := os.WriteFile(filepath.Join(dir, "main.go"), []byte("package main\nfunc main() {}\n"), 0o644); err != nil {
		t.Fatal(err)
	}
	build := exec.Command("go", "build", "-o", "agent", "main.go")
	build.Dir, build.Env = dir, append(os.Environ(), "CGO_ENABLED=0")
	if out, err := build.CombinedOutput(); err != nil {
		t.Fatalf("%s: %v\n%s", build, err, out)
	}
	return filepath.Join(dir, "agent")
}

func TestArchiveIsValidAndReproducible(t *testing.T) {
	program, output := staticProgram(t), filepath.Join(t.TempDir(), "dist", "image.tar")
	var archives [2][]byte
	for i := range archives {
		if err := os.Chtimes(program, time.Time{}, time.Now().AddDate(-i, 0, 0)); err != nil {
			t.Fatal(err)
		}
		if err := write(output, reference, []string{program}); err != nil {
			t.Fatal(err)
		}
		archives[i] = must(os.ReadFile(output))
	}
	if !bytes.Equal(archives[0], archives[1]) {
		t.Error("the same program gave two different archives")
	}
	image := must(tarball.ImageFromPath(output, new(must(name.NewTag(reference)))))
	if err := validate.Image(image); err != nil {
		t.Error(err)
	}
	config := must(image.ConfigFile())
	if config.Architecture != runtime.GOARCH || !slices.Equal(config.Config.Entrypoint, []string{"/agent"}) || !config.Created.IsZero() {
		t.Errorf("got %+v, want /agent on %s, with no time", config, runtime.GOARCH)
	}
}

func TestRefusals(t *testing.T) {
	program := staticProgram(t)
	for _, test := range []struct{ reference, program, want string }{
		{"cleat.invalid/cleat", program, "HOST/NAME:TAG"},
		{"cleat:1", program, "HOST/NAME:TAG"},
		{reference, "main.go", "main.go"},
	} {
		err := write(filepath.Join(t.TempDir(), "image.tar"), test.reference, []string{test.program})
		if err == nil || !strings.Contains(err.Error(), test.want) {
			t.Errorf("%s with %s: got %v, want an error with %q", test.reference, test.program, err, test.want)
		}
	}
}
