package atomicfile

import (
	"errors"
	"os"
	"path/filepath"
	"testing"
)

func TestReplaceLeavesOneWholeFile(t *testing.T) {
	errFull := errors.New("the disk is full")
	for _, options := range []Options{{}, {Durable: true}, {Exchange: true}, {Durable: true, Exchange: true}} {
		dir := t.TempDir()
		path := filepath.Join(dir, "file")
		options.Temp = filepath.Join(dir, "temp")
		for _, step := range []struct {
			write, want string
			err         error
		}{{"first", "first", nil}, {"second", "second", nil}, {"thi", "second", errFull}} {
			err := Replace(path, options, func(temp string) error {
				return errors.Join(os.WriteFile(temp, []byte(step.write), 0o600), step.err)
			})
			got, _ := os.ReadFile(path)
			files, _ := os.ReadDir(dir)
			if !errors.Is(err, step.err) || string(got) != step.want || len(files) != 1 {
				t.Errorf("%+v: writing %q gave %q in %v and error %v, want only %q", options, step.write, got, files, err, step.want)
			}
		}
	}
}
