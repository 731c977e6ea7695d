package conflist

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
)

// MaxFileSize bounds what a stray file can make a runtime read.
const MaxFileSize = 1 << 20

// Network is a list and the file that it came from.
type Network struct {
	*List
	File string
}

// ForPods reports whether the network could be a cluster's. The packages of Podman and CRI-O each ship a network for a
// single host, which cannot.
func (n Network) ForPods() bool {
	return n.Plugins[0].Type != "loopback" && n.Name != "podman" && n.Name != "crio"
}

// LoadDir returns a directory's networks in the order of their file names, and
// why the other files were skipped. A missing directory is an empty one.
func LoadDir(dir string) ([]Network, []*Problem) {
	files, problems := Files(dir)
	var networks []Network
	for _, file := range files {
		network, problem := LoadFile(file)
		if problem == nil {
			problem = network.ShadowedBy(networks)
		}
		if problem != nil {
			problems = append(problems, problem)
			continue
		}
		networks = append(networks, network)
	}
	return networks, problems
}

// ShadowedBy returns a problem if one of the earlier networks already has n's name.
func (n Network) ShadowedBy(earlier []Network) *Problem {
	for _, other := range earlier {
		if other.Name == n.Name {
			return inFile(n.File, fmt.Errorf("%s already defines the network %q; rename one", other.File, n.Name))
		}
	}
	return nil
}

// Files lists a directory's configuration files in order. It returns a problem for each file that looks like one
// but that runtimes ignore.
func Files(dir string) ([]string, []*Problem) { return filesIn(dir, ".conf", ".conflist", ".json") }

func filesIn(dir string, extensions ...string) (files []string, problems []*Problem) {
	entries, err := os.ReadDir(dir)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, []*Problem{inFile(dir, withoutPath(err))}
	}
	for _, entry := range entries {
		file, extension := filepath.Join(dir, entry.Name()), filepath.Ext(entry.Name())
		switch lower := strings.ToLower(extension); {
		case entry.IsDir(), !slices.Contains(extensions, lower):
		case lower != extension:
			// Loading it could give Cleat another default network than the runtime has.
			problems = append(problems, inFile(file, fmt.Errorf("runtimes ignore the extension %s; rename it to %s",
				extension, lower)))
		default:
			files = append(files, file)
		}
	}
	return files, problems
}

// LoadFile reads one network. A .conflist is followed by its drop-ins, the
// files NAME/*.conf beside it. A network with an empty name takes the file's.
func LoadFile(file string) (Network, *Problem) {
	list, err := loadList(file)
	if err != nil {
		return Network{}, inFile(file, err)
	}
	return Network{list, file}, nil
}

func loadList(file string) (*List, error) {
	data, err := read(file)
	if err != nil {
		return nil, err
	}
	parse := parseSingle
	if filepath.Ext(file) == ".conflist" {
		parse = parseList
	}
	return complete(parse, data, filepath.Dir(file), filepath.Base(file))
}

// ParseCached reads a list from libcni's cache. The cache holds the file as it was written, so the drop-ins are read from
// dir, and name is used if the list's name is empty.
func ParseCached(data []byte, dir, name string) (*List, error) {
	parse, err := parserFor(data)
	if err != nil {
		return nil, err
	}
	return complete(parse, data, dir, name)
}

func complete(parse parser, data []byte, dir, name string) (*List, error) {
	list, dropIns, err := parse(data)
	if err != nil {
		return nil, err
	}
	// Only a valid name is safe in a path.
	if dropIns && validName(list.Name) {
		if err := list.appendDropIns(filepath.Join(dir, list.Name)); err != nil {
			return nil, fmt.Errorf("drop-in %w", err)
		}
	}
	list.Name = cmp.Or(list.Name, name)
	if err := list.validate(); err != nil {
		return nil, err
	}
	return list, nil
}

// appendDropIns appends the plugins in dir to the list. A broken drop-in is an error, since the list might otherwise
// run without its firewall.
func (l *List) appendDropIns(dir string) error {
	files, problems := filesIn(dir, ".conf")
	for _, problem := range problems {
		if problem.File == dir && !errors.Is(problem, syscall.ENOTDIR) {
			return problem
		}
	}
	for _, file := range files {
		data, err := read(file)
		if err != nil {
			return inFile(file, err)
		}
		single, _, err := parseSingle(data)
		if err != nil {
			return inFile(file, err)
		}
		l.Plugins = append(l.Plugins, single.Plugins...)
	}
	return nil
}

func read(path string) ([]byte, error) {
	// Opening a pipe would block for ever.
	if info, err := os.Stat(path); err != nil {
		return nil, withoutPath(err)
	} else if !info.Mode().IsRegular() {
		return nil, errors.New("it is not a regular file")
	}
	file, err := os.Open(path)
	if err != nil {
		return nil, withoutPath(err)
	}
	defer file.Close()
	data, err := io.ReadAll(io.LimitReader(file, MaxFileSize+1))
	if len(data) > MaxFileSize {
		return nil, fmt.Errorf("it is larger than %d bytes", MaxFileSize)
	}
	return data, withoutPath(err)
}

// withoutPath strips the path from an error, since a Problem names the file itself.
func withoutPath(err error) error {
	if failed, ok := errors.AsType[*fs.PathError](err); ok {
		return failed.Err
	}
	return err
}
