package conflist

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func TestAddRollsBackWhatItStarted(t *testing.T) {
	const logs = "#!/bin/sh\necho $CNI_COMMAND ${0##*/} $(grep -c prevResult) >>${0%/*}/log\n"
	dir := writeFiles(t, map[string]string{
		"good":    logs + `echo '{}'`,
		"refuses": logs + `echo '{"code": 7, "msg": "no"}'; exit 1`,
		"crashes": logs + `[ $CNI_COMMAND = ADD ] || { echo oops >&2; exit 2; }; echo '{}'`,
	})
	list, err := Parse([]byte(`{"name": "n", "cniVersion": "1.0.0",
		"plugins": [{"type": "good"}, {"type": "crashes"}, {"type": "refuses"}, {"type": "good"}]}`))
	if err != nil {
		t.Fatal(err)
	}
	_, err = Runner{BinDirs: []string{dir}}.Add(t.Context(), list, Attachment{ContainerID: "c", IfName: "eth0"})
	const wantErr = `plugin type="refuses" failed (add): no
roll back: plugin type="refuses" failed (delete): no
plugin type="crashes" failed (delete): exit status 2: "oops"`
	if err == nil || err.Error() != wantErr {
		t.Errorf("got the error:\n%v\nwant:\n%s", err, wantErr)
	}
	log, err := os.ReadFile(filepath.Join(dir, "log"))
	const want = "ADD good 0,ADD crashes 1,ADD refuses 1,DEL refuses 1,DEL crashes 1,DEL good 1,"
	if got := strings.ReplaceAll(string(log), "\n", ","); got != want {
		t.Errorf("got the calls %q (%v), want %q", got, err, want)
	}
}
