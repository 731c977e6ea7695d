package nettest

import "os"

// OpenNamespace opens a network namespace that another program has made, with this
// process's mounts. It is held, with its servers, until the test ends.
func OpenNamespace(t TB, path string) *Namespace {
	t.Helper()
	open := func(path string) *os.File {
		file, err := os.Open(path)
		if err != nil {
			t.Fatalf("open a namespace: %v", err)
		}
		t.Cleanup(func() { _ = file.Close() })
		return file
	}
	n := &Namespace{t: t, net: open(path), mnt: open("/proc/self/ns/mnt")}
	t.Cleanup(n.close)
	return n
}
