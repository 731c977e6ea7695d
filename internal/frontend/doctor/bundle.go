package doctor

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"encoding/json"
	"errors"
	"io"
	"maps"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/cleatnet/cleat/internal/base/program"
	"github.com/cleatnet/cleat/internal/engine/attach"
	"github.com/cleatnet/cleat/internal/engine/cniconf"
	"github.com/cleatnet/cleat/internal/engine/delegate"
	"github.com/cleatnet/cleat/internal/frontend/plugin"
	"github.com/cleatnet/cleat/internal/ledger"
)

// hostCommands list the host's network state for the bundle. A command whose program is missing is skipped.
var hostCommands = map[string][]string{
	"uname": {"uname", "-srvm"}, "addresses": {"ip", "-details", "addr"}, "qdiscs": {"tc", "qdisc"},
	"routes4": {"ip", "-4", "route", "show", "table", "all"}, "routes6": {"ip", "-6", "route", "show", "table", "all"},
	"rules4": {"ip", "-4", "rule"}, "rules6": {"ip", "-6", "rule"}, "netconf": {"ip", "netconf"},
	"nftables":        {"nft", "list", "ruleset"},
	"iptables-legacy": {"iptables-legacy-save"}, "ip6tables-legacy": {"ip6tables-legacy-save"},
	"iptables": {"iptables-save"}, "ip6tables": {"ip6tables-save"},
}

// WriteBundle writes a tar.gz archive for a bug report.
func WriteBundle(out io.Writer, engine *attach.Engine, setup cniconf.Setup, findings []Finding, release string) error {
	b := bundle{files: map[string][]byte{"version.txt": []byte(release + "\n")}, safeKeys: plugin.KnownKeys()}
	b.safeKeys["plugins"] = true
	for _, network := range setup.Networks {
		list, err := json.Marshal(network.List)
		name := filepath.Base(network.File)
		if network.Behind {
			name += "-" + network.Name
		}
		b.addJSON("configuration/"+name, b.redact(list), err)
	}
	records, err := engine.Ledger.Records()
	b.err = errors.Join(b.err, err)
	for _, record := range records {
		for _, step := range record.Steps {
			b.redactParts(step.Parts)
		}
		b.addJSON("records/"+string(record.Tag())+".json", record, nil)
	}
	list, err := engine.List()
	b.addJSON("ps.json", list, err)
	events, err := RedactedEvents(engine.Ledger)
	b.addJSON("events.json", events, err)
	b.addJSON("doctor.json", findings, nil)
	for name, argv := range hostCommands {
		if path, found := program.Find(argv[0], program.SystemDirs()...); found {
			command := program.Command{Path: path, Args: argv[1:], Timeout: time.Minute, WithStderr: true}
			b.files["host/"+name+".txt"], _ = command.Run()
		}
	}
	// Errors do not stop the bundle, because a partial report of a broken host is still useful.
	if b.err != nil {
		b.files["errors.txt"] = []byte(b.err.Error() + "\n")
	}
	return b.write(out)
}

const withheld = "(withheld)"

// RedactedEvents returns the events without third-party plugins' own words, for a reader who is not the node's root.
func RedactedEvents(book *ledger.Ledger) ([]ledger.Event, error) {
	events, err := book.Events()
	for i, event := range events {
		if at := thirdPartyErrorPrefix().FindStringIndex(event.Detail); at != nil {
			events[i].Detail = event.Detail[:at[1]] + withheld
		}
	}
	return events, err
}

// thirdPartyErrorPrefix matches the text that precedes a third-party plugin's error message, which may quote its
// credentials. It is compiled on first use, because otherwise every plugin's start would pay for it.
var thirdPartyErrorPrefix = sync.OnceValue(func() *regexp.Regexp {
	return regexp.MustCompile(regexp.QuoteMeta(delegate.Quote) + `|" failed \((check|delete|gc)\): `)
})

type bundle struct {
	files map[string][]byte
	// safeKeys has the keys whose values are kept. Any other may hold a credential.
	safeKeys map[string]bool
	err      error
}

func (b *bundle) addJSON(name string, value any, err error) {
	data, encodeErr := json.MarshalIndent(value, "", "  ")
	b.files[name], b.err = append(data, '\n'), errors.Join(b.err, err, encodeErr)
}

// redactParts covers each part that holds a configuration, or a caller's arguments.
func (b *bundle) redactParts(parts ledger.Parts) {
	if call := parts.Delegate; call != nil {
		call.Args, call.Config = withheld, b.redact(call.Config)
	}
	if parts.File != nil {
		parts.File.Content = b.redact(parts.File.Content)
	}
	if group := parts.Group; group != nil {
		b.redactParts(ledger.Parts{Delegate: &group.Call})
		group.Annotation = withheld
		for i := range group.Members {
			member := &group.Members[i]
			member.List, member.Selection, member.Args, member.Capabilities = b.redact(member.List), nil, nil, nil
		}
	}
}

// redact withholds every string and number, unless all the keys that lead to it are safe.
func (b *bundle) redact(configuration json.RawMessage) json.RawMessage {
	var walk func(value any, keep bool) any
	walk = func(value any, keep bool) any {
		switch typed := value.(type) {
		case map[string]any:
			for key, inner := range typed {
				typed[key] = walk(inner, keep && (b.safeKeys[strings.ToLower(key)] || strings.HasPrefix(key, "net.")))
			}
		case []any:
			for i, inner := range typed {
				typed[i] = walk(inner, keep)
			}
		case string, json.Number:
			if !keep {
				return withheld
			}
		}
		return value
	}
	var value any
	decoder := json.NewDecoder(bytes.NewReader(configuration))
	decoder.UseNumber()
	b.err = errors.Join(b.err, decoder.Decode(&value))
	redacted, err := json.Marshal(walk(value, true))
	b.err = errors.Join(b.err, err)
	return redacted
}

func (b *bundle) write(out io.Writer) error {
	compressed := gzip.NewWriter(out)
	archive := tar.NewWriter(compressed)
	for _, name := range slices.Sorted(maps.Keys(b.files)) {
		text := b.files[name]
		header := tar.Header{Name: "cleat-report/" + name, Mode: 0o644, Size: int64(len(text)), ModTime: time.Now()}
		if err := archive.WriteHeader(&header); err != nil {
			return err
		}
		if _, err := archive.Write(text); err != nil {
			return err
		}
	}
	return errors.Join(archive.Close(), compressed.Close())
}
