package main

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/layout"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
)

// writeIndex writes an OCI archive in which tag names all the images, each for its platform.
func writeIndex(output string, tag name.Tag, images []v1.Image) error {
	var index v1.ImageIndex = empty.Index
	for _, image := range images {
		config, err := image.ConfigFile()
		if err != nil {
			return err
		}
		index = mutate.AppendManifests(index, mutate.IndexAddendum{Add: image, Descriptor: v1.Descriptor{Platform: config.Platform()}})
	}
	dir, err := os.MkdirTemp("", "cleat-image-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	tree, err := layout.Write(dir, empty.Index)
	if err != nil {
		return err
	}
	// containerd takes the name from the first, Podman and skopeo from the second.
	names := map[string]string{"io.containerd.image.name": tag.Name(), "org.opencontainers.image.ref.name": tag.Name()}
	if err := tree.AppendIndex(index, layout.WithAnnotations(names)); err != nil {
		return err
	}
	return archiveTree(output, dir)
}

func archiveTree(output, dir string) error {
	var paths []string
	err := filepath.WalkDir(dir, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && !entry.IsDir() {
			paths = append(paths, path)
		}
		return err
	})
	if err != nil {
		return err
	}
	file, err := os.Create(output)
	if err != nil {
		return err
	}
	err = archive(file, paths, func(path string) string { return strings.TrimPrefix(path, dir+"/") }, 0o644)
	return errors.Join(err, file.Close())
}
