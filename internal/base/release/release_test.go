package release

import (
	"os"
	"runtime/debug"
	"strings"
	"testing"
)

func TestChartHasTheSameVersion(t *testing.T) {
	chart, err := os.ReadFile("../../../deploy/chart/Chart.yaml")
	if err != nil {
		t.Fatal(err)
	}
	for _, key := range []string{"version", "appVersion"} {
		if !strings.Contains(string(chart), "\n"+key+": "+Version+"\n") {
			t.Errorf("the chart's %s is not %s", key, Version)
		}
	}
}

func TestStampedCommit(t *testing.T) {
	revision := debug.BuildSetting{Key: "vcs.revision", Value: "3f2a9c1b7d04e5a6b7c8d9e0f1a2b3c4d5e6f7a8"}
	for want, settings := range map[string][]debug.BuildSetting{
		"":                   {{Key: "GOOS", Value: "linux"}},
		"3f2a9c1b7d04":       {revision, {Key: "vcs.modified", Value: "false"}},
		"3f2a9c1b7d04-dirty": {revision, {Key: "vcs.modified", Value: "true"}},
	} {
		if got := stamped(settings); got != want {
			t.Errorf("%v: got %q, want %q", settings, got, want)
		}
	}
}
