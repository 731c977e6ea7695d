package main

import (
	"bytes"
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/v1/layout"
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

// relabelled copies a program, and changes the architecture that it says it was built for.
// A real cross-build would first compile Go's runtime.
func relabelled(t *testing.T, program, name string) (path, arch string) {
	t.Helper()
	path, arch = filepath.Join(t.TempDir(), name), strings.Repeat("z", len(runtime.GOARCH))
	data := bytes.ReplaceAll(must(os.ReadFile(program)), []byte("GOARCH="+runtime.GOARCH), []byte("GOARCH="+arch))
	if err := os.WriteFile(path, data, 0o755); err != nil {
		t.Fatal(err)
	}
	return path, arch
}

func TestSeveralArchitectures(t *testing.T) {
	program, dir := staticProgram(t), t.TempDir()
	other, otherArch := relabelled(t, program, "agent")
	first, second := filepath.Join(dir, "1.tar"), filepath.Join(dir, "2.tar")
	if err := errors.Join(write(first, reference, []string{program, other}), write(second, reference, []string{other, program})); err != nil {
		t.Fatal(err)
	}
	if !bytes.Equal(must(os.ReadFile(first)), must(os.ReadFile(second))) {
		t.Error("the same programs gave two different archives")
	}
	must(exec.Command("tar", "-C", dir, "-xf", first).Output())
	top := must(layout.ImageIndexFromPath(dir))
	named := must(top.IndexManifest()).Manifests
	if len(named) != 1 || named[0].Annotations["io.containerd.image.name"] != reference {
		t.Fatalf("the archive holds %+v, want only %s", named, reference)
	}
	index := must(top.ImageIndex(named[0].Digest))
	if err := validate.Index(index); err != nil {
		t.Error(err)
	}
	var platforms []string
	for _, image := range must(index.IndexManifest()).Manifests {
		platforms = append(platforms, image.Platform.String())
	}
	if want := []string{"linux/" + runtime.GOARCH, "linux/" + otherArch}; !slices.Equal(platforms, want) {
		t.Errorf("got images for %v, want %v", platforms, want)
	}

	stray, _ := relabelled(t, program, "plugin")
	if err := write(first, reference, []string{program, stray}); err == nil || !strings.Contains(err.Error(), "the same programs") {
		t.Errorf("with one program for each architecture: got %v, want a refusal", err)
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
