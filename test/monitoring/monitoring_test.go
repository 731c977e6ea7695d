// Package monitoring checks the chart's alerts and dashboard against Debian's promtool, the agent's metrics and the manual.
package monitoring

import (
	"encoding/json"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"k8s.io/apimachinery/pkg/util/yaml"

	"github.com/cleatnet/cleat/internal/testkit/doctest"
)

const (
	root          = "../.."
	alertsFile    = root + "/deploy/chart/monitoring/alerts.yaml"
	dashboardFile = root + "/deploy/chart/monitoring/dashboard.json"
	casesFile     = "testdata/alerts_test.yaml"
	runbook       = "docs/how-to/troubleshooting.md"
)

func read(t *testing.T, path string) []byte {
	t.Helper()
	text, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	return text
}

// decode reads YAML or JSON.
func decode[T any](t *testing.T, path string) (value T) {
	t.Helper()
	if err := yaml.Unmarshal(read(t, path), &value); err != nil {
		t.Fatalf("%s: %v", path, err)
	}
	return value
}

// promtool runs it with a value, if there is one, in a file that is its last argument.
func promtool(t *testing.T, value any, args ...string) {
	t.Helper()
	if value != nil {
		path := filepath.Join(t.TempDir(), "input.yaml")
		text, err := json.Marshal(value) // JSON is YAML.
		if err == nil {
			err = os.WriteFile(path, text, 0o600)
		}
		if err != nil {
			t.Fatal(err)
		}
		args = append(args, path)
	}
	if out, err := exec.Command(root+"/.cache/prometheus/usr/bin/promtool", args...).CombinedOutput(); err != nil {
		t.Errorf("promtool %s (scripts/packages.sh unpacks it): %v\n%s", strings.Join(args, " "), err, out)
	}
}

type alert struct {
	Alert, Expr string
	Annotations map[string]string
}

func alerts(t *testing.T) (all []alert) {
	t.Helper()
	groups := decode[struct{ Groups []struct{ Rules []alert } }](t, alertsFile).Groups
	if len(groups) != 1 || len(groups[0].Rules) == 0 {
		t.Fatalf("%s has the groups %v, and the chart takes just one", alertsFile, groups)
	}
	return groups[0].Rules
}

func panelQueries(t *testing.T) (all []string) {
	t.Helper()
	type panel struct{ Targets []struct{ Expr string } }
	for _, one := range decode[struct{ Panels []panel }](t, dashboardFile).Panels {
		for _, target := range one.Targets {
			all = append(all, strings.NewReplacer("$__rate_interval", "5m", "$node", ".*").Replace(target.Expr))
		}
	}
	if len(all) == 0 {
		t.Fatalf("%s has no query", dashboardFile)
	}
	return all
}

func TestAlerts(t *testing.T) {
	promtool(t, nil, "check", "rules", "--lint-fatal", alertsFile)
	promtool(t, nil, "test", "rules", casesFile)

	type check struct {
		AlertName string `json:"alertname"`
		Expected  []any  `json:"exp_alerts"`
	}
	type testCase struct {
		Checks []check `json:"alert_rule_test"`
	}
	fires, rests := map[string]bool{}, map[string]bool{}
	for _, one := range decode[struct{ Tests []testCase }](t, casesFile).Tests {
		for _, c := range one.Checks {
			if len(c.Expected) > 0 {
				fires[c.AlertName] = true
			} else {
				rests[c.AlertName] = true
			}
		}
	}
	for _, one := range alerts(t) {
		if !fires[one.Alert] || !rests[one.Alert] {
			t.Errorf("%s needs a check in which %s fires, and one in which it does not", casesFile, one.Alert)
		}
	}
}

func TestEachAlertLinksToItsEntry(t *testing.T) {
	headings := doctest.Read(t, root+"/"+runbook).Headings
	for _, one := range alerts(t) {
		if link := one.Annotations["runbook_url"]; !strings.HasSuffix(link, "/"+runbook+"#"+strings.ToLower(one.Alert)) {
			t.Errorf("%s links to %q", one.Alert, link)
		} else if !slices.Contains(headings, one.Alert) {
			t.Errorf("%s has no heading %s", runbook, one.Alert)
		}
	}
}

func TestDashboardsQueriesParse(t *testing.T) {
	var rules []map[string]string
	for i, query := range panelQueries(t) {
		rules = append(rules, map[string]string{"record": fmt.Sprint("query", i), "expr": query})
	}
	promtool(t, map[string]any{"groups": []any{map[string]any{"name": "panels", "rules": rules}}}, "check", "rules")
}

// agentsMetrics returns the names that the agent's source declares. No one agent has them all, since its modes differ.
func agentsMetrics(t *testing.T) (names []string) {
	t.Helper()
	declaration := regexp.MustCompile(`prometheus\.(NewDesc\(|\w+Opts\{\s*Name: )"(cleat_\w+)"`)
	err := filepath.WalkDir(root+"/internal/agent", func(path string, _ fs.DirEntry, err error) error {
		if err != nil || !strings.HasSuffix(path, ".go") || strings.HasSuffix(path, "_test.go") {
			return err
		}
		for _, match := range declaration.FindAllStringSubmatch(string(read(t, path)), -1) {
			if name := match[2]; strings.HasPrefix(match[1], "Histogram") {
				names = append(names, name+"_bucket", name+"_count", name+"_sum")
			} else {
				names = append(names, name)
			}
		}
		return nil
	})
	if err != nil {
		t.Fatal(err)
	}
	return names
}

func TestQueriesNameOnlyTheAgentsMetrics(t *testing.T) {
	queries := panelQueries(t)
	for _, one := range alerts(t) {
		queries = append(queries, one.Expr)
	}
	// Prometheus itself makes up, and the client library has the other two.
	known := append(agentsMetrics(t), "up", "process_resident_memory_bytes", "process_cpu_seconds_total")
	// What is left of a query without its labels, times, functions, operators and numbers is the names of metrics.
	other, word := regexp.MustCompile(`\{[^}]*}|\[[\w:]+]| and |\b\w+ by \([^)]*\)|\w+\(`), regexp.MustCompile(`[a-zA-Z_]\w*`)
	for _, query := range queries {
		names := word.FindAllString(other.ReplaceAllString(query, " "), -1)
		if len(names) == 0 || slices.ContainsFunc(names, func(name string) bool { return !slices.Contains(known, name) }) {
			t.Errorf("the agent does not have all of %q, in %s", names, query)
		}
	}
}
