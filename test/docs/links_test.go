package docs

import (
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/cleatnet/cleat/internal/testkit/doctest"
)

var (
	markdownLink = regexp.MustCompile(`\]\(([^)\s]+)\)`)
	quotedPage   = regexp.MustCompile(`\bdocs/[\w/.-]+\.(md|svg)(#[\w-]+)?`)
	punctuation  = regexp.MustCompile(`[^\pL\pN _-]`)
)

// anchors returns the anchors that GitHub gives to the headings of a page.
func anchors(t *testing.T, path string) (all []string) {
	t.Helper()
	for _, heading := range doctest.Read(t, path).Headings {
		all = append(all, strings.ReplaceAll(punctuation.ReplaceAllString(strings.ToLower(heading), ""), " ", "-"))
	}
	return all
}

// links returns the relative links of a page, each as a path from this directory with its anchor, if any.
func links(t *testing.T, page string) (targets []string) {
	t.Helper()
	for _, match := range markdownLink.FindAllStringSubmatch(doctest.Read(t, page).Prose, -1) {
		switch target := match[1]; {
		case strings.HasPrefix(target, "#"):
			targets = append(targets, page+target)
		case !strings.Contains(target, "://"):
			targets = append(targets, filepath.Join(filepath.Dir(page), target))
		}
	}
	return targets
}

func checkTarget(t *testing.T, source, target string) {
	t.Helper()
	path, anchor, hasAnchor := strings.Cut(target, "#")
	if _, err := os.Stat(path); err != nil {
		t.Errorf("%s refers to %s, which does not exist", source, path)
	} else if hasAnchor && !slices.Contains(anchors(t, path), anchor) {
		t.Errorf("%s refers to %s, and that page has no such heading", source, target)
	}
}

func TestEveryLinkLeadsSomewhere(t *testing.T) {
	t.Parallel()
	for _, page := range files(t, ".md") {
		for _, target := range links(t, page) {
			checkTarget(t, page, target)
		}
	}
}

func TestEveryPageThatCodeNamesExists(t *testing.T) {
	t.Parallel()
	for _, path := range files(t, ".go", ".sh", ".yaml", ".yml", ".tpl", ".service") {
		text, err := os.ReadFile(path)
		if err != nil {
			t.Fatal(err)
		}
		for _, target := range quotedPage.FindAllString(string(text), -1) {
			checkTarget(t, path, filepath.Join(root, target))
		}
	}
}

// The plugins' pages have their own index, in the page on configuration.
func TestEveryPageIsInAnIndex(t *testing.T) {
	t.Parallel()
	const index = root + "/docs/README.md"
	listed := slices.Concat([]string{index}, links(t, index), links(t, root+"/docs/reference/configuration.md"))
	for _, page := range files(t, ".md") {
		if strings.HasPrefix(page, root+"/docs/") && !slices.Contains(listed, page) {
			t.Errorf("%s is not in %s", page, index)
		}
	}
}
