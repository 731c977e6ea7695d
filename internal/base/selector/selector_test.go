package selector

import (
	"reflect"
	"strings"
	"testing"
)

var labels = map[string]string{"app": "web-1", "tier": "", "example.com/team": "it's", "has": "x", "in": "y"}

var examples = map[string]bool{
	"": true, " \t": true, "all()": true, "all( )": true, "!all()": false, "global()": true,
	"has(app)": true, "has( tier )": true, "has(none)": false, "!has(none)": true, "!!has(none)": false, "! !(!has(none))": true,
	"app == 'web-1'": true, `app=="web"`: false, "tier == ''": true, "none == ''": false,
	"app != 'web-1'": false, "none != 'x'": true, `example.com/team == "it's"`: true,
	"app contains 'b-'": true, "none contains ''": false, "app contains'x'": false,
	"app starts with 'web'": true, "app startswith '1'": false, "app ends \t with '1'": true, "none endswith ''": false,
	"app in {'db', 'web-1'}": true, "app in {}": false, "app in{'web-1',}": true, "none in {''}": false,
	"app not in {'web-1'}": false, "none notin {'x'}": true, "has == 'x'": true, "in in {'y'}": true,
	"has(app) || has(none) && has(none)": true, "(has(app) || has(none)) && has(none)": false,
	"!app == 'x' && has(app)": true, "!(has(app) && has(none))": true, "has(none) || (has(none) || has(app))": true,
}

func TestMatches(t *testing.T) {
	for text, want := range examples {
		if s, err := Parse(text); err != nil || s.Matches(labels) != want {
			t.Errorf("%q gives %t and the error %v, want %t", text, s.Matches(labels), err, want)
		}
	}
}

func TestGlobalIsGiven(t *testing.T) {
	s, err := Parse("global() && !has(app)")
	none := func(string) (string, bool) { return "", false }
	if err != nil || !s.Evaluate(none, true) || s.Evaluate(none, false) {
		t.Errorf("global() does not follow its argument; the error is %v", err)
	}
}

func TestRefusals(t *testing.T) {
	for text, want := range map[string]string{
		"app":              "it ends where it needs ==",
		"app = 'x'":        `it has "= 'x'" where it needs ==`,
		"app == x":         "a value in quotation marks",
		"app == 'x":        "the closing '",
		"app in {'a' 'b'}": "where it needs }",
		"app in {,}":       "where it needs }",
		"app inside {'a'}": "where it needs {",
		"has (app)":        "where it needs ==",
		"has()":            "a label's key",
		"(has(app)":        "it ends where it needs )",
		"has(app) &":       "&&, || or the end",
		"has(app) ||":      "a label's key",
		"has(app)\n":       "&&, || or the end",
		"!= 'x'":           "a label's key",

		strings.Repeat("(", 1<<20):              "deeper than the limit of 100",
		"has(" + strings.Repeat("k", 513) + ")": "longer than the limit of 512",
	} {
		if _, err := Parse(text); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%.40q gives the error %v, want %q", text, err, want)
		}
	}
}

// FuzzParse checks that whatever is accepted is printed as the same expression.
func FuzzParse(f *testing.F) {
	for text := range examples {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		s, err := Parse(text)
		if err != nil {
			return
		}
		again, err := Parse(s.String())
		if err != nil || !reflect.DeepEqual(s, again) || s.Matches(labels) != again.Matches(labels) {
			t.Errorf("%q is printed as %q, which is read as %q with the error %v", text, s, again, err)
		}
	})
}
