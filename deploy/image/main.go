// Image packs static programs into a container image archive, with no container
// engine. The same programs always give the same bytes.
//
//	image -name cleat.invalid/cleat:0.1.0 -o dist/cleat-image.tar bin/cleat bin/cleatd
package main

import (
	"archive/tar"
	"bytes"
	"debug/buildinfo"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"path/filepath"

	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
)

func main() {
	reference := flag.String("name", "", "the image's `HOST/NAME:TAG`")
	output := flag.String("o", "", "the archive to write")
	flag.Parse()
	if err := write(*output, *reference, flag.Args()); err != nil {
		fmt.Fprintln(os.Stderr, "image:", err)
		os.Exit(1)
	}
}

// write makes an image that has the programs in its root, and starts the last.
func write(output, reference string, programs []string) error {
	if output == "" || len(programs) == 0 {
		return errors.New("usage: image -name HOST/NAME:TAG -o FILE PROGRAM [PROGRAM]")
	}
	tag, err := name.NewTag(reference, name.StrictValidation)
	if err != nil {
		return fmt.Errorf("-name must be HOST/NAME:TAG: %w", err)
	}
	config := &v1.ConfigFile{OS: "linux", RootFS: v1.RootFS{Type: "layers"}, Config: v1.Config{
		Entrypoint: []string{"/" + filepath.Base(programs[len(programs)-1])},
		// The agent looks for the host's iptables here, once it has changed its root.
		Env: []string{"PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"},
	}}
	if config.Architecture, err = architecture(programs); err != nil {
		return err
	}
	layer, err := pack(programs)
	if err != nil {
		return fmt.Errorf("pack the programs: %w", err)
	}
	image, err := mutate.ConfigFile(empty.Image, config)
	if err == nil {
		image, err = mutate.AppendLayers(image, layer)
	}
	if err == nil {
		err = os.MkdirAll(filepath.Dir(output), 0o755)
	}
	if err == nil {
		err = tarball.WriteToFile(output, tag, image)
	}
	if err != nil {
		return fmt.Errorf("write %s: %w", output, err)
	}
	return nil
}

// architecture returns what the programs were built for, provided that they can run with no libraries.
func architecture(programs []string) (arch string, err error) {
	for _, program := range programs {
		info, err := buildinfo.ReadFile(program)
		if err != nil {
			return "", err
		}
		built := map[string]string{}
		for _, setting := range info.Settings {
			built[setting.Key] = setting.Value
		}
		if built["GOOS"] != "linux" || built["CGO_ENABLED"] != "0" {
			return "", fmt.Errorf("%s must be built with GOOS=linux and CGO_ENABLED=0", program)
		}
		if arch != "" && arch != built["GOARCH"] {
			return "", fmt.Errorf("%s is for %s, and %s for %s", programs[0], arch, program, built["GOARCH"])
		}
		arch = built["GOARCH"]
	}
	return arch, nil
}

// pack leaves out owners and times, which differ from build to build.
func pack(programs []string) (v1.Layer, error) {
	var archive bytes.Buffer
	files := tar.NewWriter(&archive)
	for _, program := range programs {
		data, err := os.ReadFile(program)
		if err != nil {
			return nil, err
		}
		if err := files.WriteHeader(&tar.Header{Name: filepath.Base(program), Mode: 0o755, Size: int64(len(data))}); err != nil {
			return nil, err
		}
		if _, err := files.Write(data); err != nil {
			return nil, err
		}
	}
	if err := files.Close(); err != nil {
		return nil, err
	}
	open := func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(archive.Bytes())), nil }
	return tarball.LayerFromOpener(open, tarball.WithCompressedCaching)
}
