package install

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
)

// Directory is a plugin directory that is looked after for a long time.
type Directory struct {
	Path string
	// verified is the program's file as it was when it was last read and found to be Cleat.
	verified os.FileInfo
}

// Repair puts Cleat's plugins back where another installer has overwritten them, and returns their names. It keeps that
// installer's plugins in KeptDir, as Install does. It does nothing once Cleat has been uninstalled or has handed over.
func (d *Directory) Repair() (repaired []string, err error) {
	dir, path := d.Path, filepath.Join(d.Path, program)
	info, programErr := os.Stat(path)
	if _, namesErr := os.Stat(filepath.Join(dir, namesFile)); namesErr != nil || programErr != nil {
		return nil, nil
	}
	unchanged := d.verified != nil && os.SameFile(info, d.verified) &&
		info.Size() == d.verified.Size() && info.ModTime().Equal(d.verified.ModTime())
	if unchanged || IsCleat(path) {
		d.verified = info
	} else { // An installer that writes through a link overwrites the program itself.
		i := slices.IndexFunc(copied, func(name string) bool { return IsCleat(filepath.Join(dir, name)) })
		if i < 0 {
			return nil, fmt.Errorf("another program has overwritten %s; run `cleat install --replace`, or restart Cleat's pod", path)
		} else if err := put(path, copyOf(filepath.Join(dir, copied[i]))); err != nil {
			return nil, err
		}
		repaired = append(repaired, program)
	}
	for _, name := range Overwritten(dir) {
		nameErr := keep(dir, name)
		if nameErr == nil {
			nameErr = Symlink(program, filepath.Join(dir, name))
		}
		if err = errors.Join(err, nameErr); nameErr == nil {
			repaired = append(repaired, name)
		}
	}
	return repaired, err
}
