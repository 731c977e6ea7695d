// Image packs static programs into a container image archive, with no container
// engine. The same programs always give the same bytes.
//
//	image -name cleat.invalid/cleat:0.1.0 -o dist/cleat-image.tar bin/cleat bin/cleatd
//
// Programs for one architecture give a docker-archive, which every engine loads.
// Programs for several give an OCI archive, with an image for each under one name.
package main

import (
	"archive/tar"
	"bytes"
	"debug/buildinfo"
	"errors"
	"flag"
	"fmt"
	"io"
	"maps"
	"os"
	"path/filepath"
	"slices"

	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"github.com/google/go-containerregistry/pkg/v1/types"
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

// write makes an image of each architecture's programs.
func write(output, reference string, programs []string) error {
	if output == "" || len(programs) == 0 {
		return errors.New("usage: image -name HOST/NAME:TAG -o FILE PROGRAM [PROGRAM]")
	}
	tag, err := name.NewTag(reference, name.StrictValidation)
	if err != nil {
		return fmt.Errorf("-name must be HOST/NAME:TAG: %w", err)
	}
	groups, err := byArchitecture(programs)
	if err != nil {
		return err
	}
	var images []v1.Image
	for _, arch := range slices.Sorted(maps.Keys(groups)) {
		image, err := build(arch, groups[arch], len(groups) > 1)
		if err != nil {
			return fmt.Errorf("pack the programs for %s: %w", arch, err)
		}
		images = append(images, image)
	}
	if err := os.MkdirAll(filepath.Dir(output), 0o755); err != nil {
		return err
	}
	if len(images) == 1 {
		err = tarball.WriteToFile(output, tag, images[0])
	} else {
		err = writeIndex(output, tag, images)
	}
	if err != nil {
		return fmt.Errorf("write %s: %w", output, err)
	}
	return nil
}

// byArchitecture sorts programs by what they were built for, provided that they can
// run with no libraries, and that every architecture has the same ones.
func byArchitecture(programs []string) (map[string][]string, error) {
	groups := map[string][]string{}
	var last string
	for _, program := range programs {
		info, err := buildinfo.ReadFile(program)
		if err != nil {
			return nil, err
		}
		built := map[string]string{}
		for _, setting := range info.Settings {
			built[setting.Key] = setting.Value
		}
		if built["GOOS"] != "linux" || built["CGO_ENABLED"] != "0" {
			return nil, fmt.Errorf("%s must be built with GOOS=linux and CGO_ENABLED=0", program)
		}
		last = built["GOARCH"]
		groups[last] = append(groups[last], program)
	}
	for arch, group := range groups {
		if !slices.EqualFunc(group, groups[last], func(a, b string) bool { return filepath.Base(a) == filepath.Base(b) }) {
			return nil, fmt.Errorf("%s has %v, and %s has %v; give each the same programs in the same order", arch, group, last, groups[last])
		}
	}
	return groups, nil
}

// build makes an image that has the programs in its root, and starts the last.
func build(arch string, programs []string, oci bool) (v1.Image, error) {
	base, layerType := empty.Image, types.DockerLayer
	if oci {
		base, layerType = mutate.ConfigMediaType(mutate.MediaType(base, types.OCIManifestSchema1), types.OCIConfigJSON), types.OCILayer
	}
	layer, err := pack(programs, layerType)
	if err != nil {
		return nil, err
	}
	image, err := mutate.ConfigFile(base, &v1.ConfigFile{OS: "linux", Architecture: arch, RootFS: v1.RootFS{Type: "layers"}, Config: v1.Config{
		Entrypoint: []string{"/" + filepath.Base(programs[len(programs)-1])},
		// The agent looks for the host's iptables here, once it has changed its root. The commands change theirs too.
		Env: []string{"PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", "CLEAT_HOST_ROOT=/host"},
	}})
	if err != nil {
		return nil, err
	}
	return mutate.AppendLayers(image, layer)
}

// pack makes a layer of the programs.
func pack(programs []string, mediaType types.MediaType) (v1.Layer, error) {
	var layer bytes.Buffer
	if err := archive(&layer, programs, filepath.Base, 0o755); err != nil {
		return nil, err
	}
	open := func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(layer.Bytes())), nil }
	return tarball.LayerFromOpener(open, tarball.WithCompressedCaching, tarball.WithMediaType(mediaType))
}

// archive writes files as a tar. It leaves out owners and times, which differ from build to build.
func archive(out io.Writer, paths []string, nameOf func(path string) string, mode int64) error {
	files := tar.NewWriter(out)
	for _, path := range paths {
		data, err := os.ReadFile(path)
		if err != nil {
			return err
		}
		if err := files.WriteHeader(&tar.Header{Name: nameOf(path), Mode: mode, Size: int64(len(data))}); err != nil {
			return err
		}
		if _, err := files.Write(data); err != nil {
			return err
		}
	}
	return files.Close()
}
