package conflist

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/google/go-cmp/cmp"
)

func writeFiles(t *testing.T, files map[string]string) (dir string) {
	t.Helper()
	dir = t.TempDir()
	for name, text := range files {
		path := filepath.Join(dir, name)
		if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
			t.Fatal(err)
		}
		if err := os.WriteFile(path, []byte(text), 0o755); err != nil {
			t.Fatal(err)
		}
	}
	return dir
}

func summary(list *List) string {
	text := list.Name + " " + list.Version
	for _, plugin := range list.Plugins {
		text += " " + plugin.Type
	}
	return text
}

func TestLoadDir(t *testing.T) {
	dir := writeFiles(t, map[string]string{
		"01.conf":     "\uFEFF{\r\n\"cniVersion\": \"0.3.1\", \"name\": \"windows\",\r\n\"type\": \"a\"}\r\n",
		"02.json":     `{"type": "a"}`,
		"03.conflist": `{"name": "drop", "cniVersion": "0.4.0", "cniVersions": ["1.1.0", "2.0.0", "1.0.0"], "plugins": [{"type": "a"}]}`,
		"drop/2.conf": `{"type": "c"}`, "drop/1.conf": "\uFEFF" + `{"type": "b"}`, "drop/3.txt": "no",
		"04.conflist":   `{"name": "closed", "cniVersion": "1.0.0", "loadOnlyInlinedPlugins": "TRUE", "plugins": [{"type": "a"}]}`,
		"closed/1.conf": `{"type": "b"}`,
		"05.conflist~":  "no", "06.conf/x": "no",

		"10.conf":     `{"name": "windows", "type": "b"}`,
		"11.CONF":     `{"name": "upper", "type": "a"}`,
		"12.conf":     " \n",
		"13.conflist": "{\r\n\"name\": \"x\"\r\n\"plugins\": []}",
		"14.conflist": "{\n\"name\": \"x\",\n\"plugins\": [\n{\"type\": 1}]}",
		"15.conflist": "{\n\"name\": \"x\",\n",
		"16.conf":     `{"name": "x", "plugins": [{"type": "a"}]}`,
		"17.conflist": `{"name": "x", "plugins": [{"type": "a"}, null]}`,
		"18.conflist": `{"name": "x"}`,
		"19.conflist": `{"name": "../x", "plugins": [{"type": "a"}]}`,
		"20.conf":     `{"name": "x", "type": "../a"}`,
		"21.conf":     `{"name": "x", "type": "a"}` + strings.Repeat(" ", MaxFileSize),
		"22.conf":     "\xff\xfe{\x00",
		"23.conflist": `{"name": "torn", "plugins": [{"type": "a"}]}`, "torn/1.conf": "{\n?",
		"24.conflist": `[]`,
		"25.conflist": `{"type": "a"}`,
	})
	if err := syscall.Mkfifo(filepath.Join(dir, "26.conf"), 0o600); err != nil {
		t.Fatal(err)
	}
	networks, problems := LoadDir(dir)
	var got []string
	for _, network := range networks {
		got = append(got, filepath.Base(network.File)+" "+summary(network.List))
	}
	for _, problem := range problems {
		got = append(got, strings.ReplaceAll(problem.Error(), dir+"/", ""))
	}
	want := []string{
		"01.conf windows 0.3.1 a",
		"02.json 02.json  a",
		"03.conflist drop 1.1.0 a b c",
		"04.conflist closed 1.0.0 a",

		"11.CONF: runtimes ignore the extension .CONF; rename it to .conf",
		`10.conf: 01.conf already defines the network "windows"; rename one`,
		"12.conf: it is empty",
		`13.conflist:3: invalid character '"' after object key:value pair`,
		"14.conflist:4: plugins.type: found number, want string",
		"15.conflist:2: unexpected end of JSON input",
		"16.conf: it is a list of plugins; give it the extension .conflist",
		`17.conflist: plugins[1]: "type" is missing`,
		`18.conflist: it has no plugins; list them under "plugins"`,
		`19.conflist: "name" is "../x"; use letters, digits, "_", "." and "-"`,
		`20.conf: "type" is "../a"; give a plugin's name, not a path`,
		"21.conf: it is larger than 1048576 bytes",
		"22.conf: it is in UTF-16; save it as UTF-8",
		"23.conflist: drop-in torn/1.conf:2: invalid character '?' looking for beginning of object key string",
		"24.conflist:1: the top level: found array, want object",
		`25.conflist: "name" is missing`,
		"26.conf: it is not a regular file",
	}
	if diff := cmp.Diff(want, got); diff != "" {
		t.Errorf("-want +got:\n%s", diff)
	}

	// A list that is stored and read back gains no second set of drop-ins.
	stored, err := json.Marshal(networks[2].List)
	if err != nil {
		t.Fatal(err)
	}
	if list, err := ParseCached(stored, dir, ""); err != nil || summary(list) != "drop 1.1.0 a b c" {
		t.Errorf("%s came back as %v, %v", stored, list, err)
	}
}

func TestMissingDirectoryIsEmpty(t *testing.T) {
	if networks, problems := LoadDir(filepath.Join(t.TempDir(), "none")); len(networks)+len(problems) > 0 {
		t.Errorf("got %v and %v", networks, problems)
	}
}

func FuzzParse(f *testing.F) {
	f.Add(`{"name": "a", "cniVersion": "1.0.0", "disableGC": "true", "plugins": [{"type": "b"}]}`)
	f.Add("\uFEFF" + `{"name": "a", "type": "b", "capabilities": {"c": true}}`)
	f.Fuzz(func(t *testing.T, text string) {
		list, err := Parse([]byte(text))
		if err != nil {
			return
		}
		stored, err := json.Marshal(list)
		if err != nil {
			t.Fatal(err)
		}
		if again, err := Parse(stored); err != nil || fmt.Sprint(summary(again), again.DisableGC) != fmt.Sprint(summary(list), list.DisableGC) {
			t.Errorf("%s came back as %v, %v", stored, again, err)
		}
	})
}
