package differential

import (
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/cleatnet/cleat/internal/testkit/nettest"
)

const compatibilityPage = "../../docs/reference/compatibility.md"

// table returns the cells of the table under a heading of a page, without its header. It returns none if there is no table.
func table(t *testing.T, path, heading string) (rows [][]string) {
	t.Helper()
	page, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	_, section, _ := strings.Cut(string(page), "\n## "+heading+"\n")
	section, _, _ = strings.Cut(section, "\n## ")
	for line := range strings.Lines(section) {
		if inner, isRow := strings.CutPrefix(strings.TrimSpace(line), "|"); isRow {
			cells := strings.Split(strings.TrimSuffix(inner, "|"), "|")
			for i := range cells {
				cells[i] = strings.TrimSpace(cells[i])
			}
			rows = append(rows, cells)
		}
	}
	return rows[min(2, len(rows)):]
}

// listedDifferences returns the rows of the compatibility page's table of differences, and of that on each plugin's page.
func listedDifferences(t *testing.T) [][]string {
	t.Helper()
	rows := table(t, compatibilityPage, "Differences")
	pages, err := filepath.Glob("../../docs/reference/plugins/*.md")
	if err != nil {
		t.Fatal(err)
	}
	for _, page := range pages {
		rows = append(rows, table(t, page, "Differences from the reference plugin")...)
	}
	return rows
}

// captures returns what the pattern's group matches, each once.
func captures(pattern, text string) (found []string) {
	for _, match := range regexp.MustCompile(pattern).FindAllStringSubmatch(text, -1) {
		found = append(found, match[1])
	}
	return slices.Compact(slices.Sorted(slices.Values(found)))
}

func TestTheTableHasExactlyTheAllowances(t *testing.T) {
	t.Parallel()
	var listed, names []string
	for _, row := range listedDifferences(t) {
		if len(row) != 5 || row[3] == "" {
			t.Errorf("this row gives no reason: %q", row)
		} else if row[4] != "" {
			listed = append(listed, strings.Trim(row[4], "`"))
		}
	}
	for _, a := range allowances {
		names = append(names, a.name)
		if !slices.ContainsFunc(slices.Concat(everywhere, inGuest), func(s scenario) bool { return s.name == a.example }) {
			t.Errorf("%s: no scenario is called %q", a.name, a.example)
		}
	}
	slices.Sort(listed)
	slices.Sort(names)
	if diff := cmp.Diff(listed, names); diff != "" {
		t.Errorf("-the table +the allowances:\n%s", diff)
	}
}

// The programs also decode the protocol, and bridge what nft prints.
var (
	protocolWords = strings.Fields(`address args capabilities cni cniVersion code details dns domain dst gateway gw ignoreunknown interface interfaces
		ip ip4 ip6 ipam ips mac msg name nameservers options prevResult routes runtimeConfig sandbox search supportedVersions type version`)
	nftWords = strings.Fields(`add addr bytes chain comment counter delete dnat expr family field flags flush goto handle hook index json_schema_version jump
		left masquerade match metainfo nftables op packets payload policy port prio protocol redirect release_name right rule snat table target`)
)

// The reference's keys are read from its programs, which keep their structs' tags.
func TestEveryKeyOfTheReferenceIsCompared(t *testing.T) {
	t.Parallel()
	programs, err := os.ReadDir(nettest.Reference)
	if err != nil {
		t.Fatal(err)
	}
	for _, entry := range programs {
		kind := entry.Name()
		program, err := os.ReadFile(filepath.Join(nettest.Reference, kind))
		if err != nil {
			t.Fatal(err)
		}
		var sent strings.Builder
		for _, s := range slices.Concat(everywhere, inGuest) {
			if strings.Contains(s.conflist(), `"type":"`+kind+`"`) && !s.refused {
				sent.WriteString(strings.ReplaceAll(s.conflist(), capable, "") + s.runtime)
			}
		}
		var listed []string
		for _, row := range table(t, compatibilityPage, "Keys") {
			if row[0] != "`"+kind+"`" || row[2] == "newer" {
				continue
			}
			keys := captures("`(\\w+)`", row[1])
			listed = append(append(listed, kind), keys...)
			for _, key := range keys {
				if row[2] == "yes" && !strings.Contains(sent.String(), `"`+key+`":`) {
					t.Errorf("%s: the table says that %s is compared, and no scenario has it", kind, key)
				}
			}
		}
		if sent.Len() == 0 || len(listed) == 0 {
			t.Errorf("%s lacks a scenario, or a row in the table", kind)
		}
		for _, key := range captures(`json:"(\w+)`, string(program)) {
			if !slices.Contains(listed, key) && !slices.Contains(protocolWords, key) && (kind != "bridge" || !slices.Contains(nftWords, key)) {
				t.Errorf("%s knows the key %s, which the table lacks", kind, key)
			}
		}
	}
}
