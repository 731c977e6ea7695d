package torture

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
)

// TestKnownHistories runs the shrunk histories that have found a fault.
func TestKnownHistories(t *testing.T) {
	t.Parallel()
	paths, _ := filepath.Glob("testdata/*.jsonl")
	if *replay != "" {
		paths = []string{*replay}
	}
	for _, path := range paths {
		t.Run(strings.TrimSuffix(filepath.Base(path), ".jsonl"), func(t *testing.T) {
			t.Parallel()
			text, err := os.ReadFile(path)
			if err != nil {
				t.Fatal(err)
			}
			h, err := parseHistory(text)
			if err != nil {
				t.Fatal(err)
			}
			if f := playAlone(h); f != nil {
				t.Errorf("step %d of %d: %v", f.step, len(h), f)
			}
		})
	}
}
