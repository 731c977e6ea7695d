package conflist

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"reflect"
	"strings"

	"github.com/cleatnet/cleat/internal/base/bom"
)

// Problem says why a file was skipped.
type Problem struct {
	// File is empty for a list that came from no file.
	File string
	// Line counts from 1. It is 0 where no one line is at fault.
	Line int
	Err  error
}

func (p *Problem) Error() string {
	switch {
	case p.File == "":
		return fmt.Sprintf("line %d: %v", p.Line, p.Err)
	case p.Line == 0:
		return fmt.Sprintf("%s: %v", p.File, p.Err)
	}
	return fmt.Sprintf("%s:%d: %v", p.File, p.Line, p.Err)
}

func (p *Problem) Unwrap() error { return p.Err }

// inFile attributes err to a file, and keeps the line that decode found.
func inFile(file string, err error) *Problem {
	if p, ok := errors.AsType[*Problem](err); ok && p.File == "" {
		return &Problem{file, p.Line, p.Err}
	}
	return &Problem{File: file, Err: err}
}

// decode is json.Unmarshal with errors for the person who wrote the file.
func decode(data []byte, into any) error {
	data = bom.Trim(data)
	if len(bytes.TrimSpace(data)) == 0 {
		return errors.New("it is empty")
	} else if bytes.HasPrefix(data, []byte("\xff\xfe")) || bytes.HasPrefix(data, []byte("\xfe\xff")) {
		return errors.New("it is in UTF-16; save it as UTF-8")
	}
	// An offset counts the byte at fault.
	line := func(offset int64) int { return 1 + bytes.Count(data[:max(offset-1, 0)], []byte("\n")) }
	err := json.Unmarshal(data, into)
	if syntax, ok := errors.AsType[*json.SyntaxError](err); ok {
		return &Problem{Line: line(syntax.Offset), Err: err}
	} else if wrong, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
		return &Problem{Line: line(wrong.Offset), Err: fmt.Errorf("%s: found %s, want %s",
			cmp.Or(strings.TrimPrefix(wrong.Field, "pluginKeys."), "the top level"), wrong.Value, jsonName(wrong.Type))}
	}
	return err
}

func jsonName(t reflect.Type) string {
	switch t.Kind() {
	case reflect.Struct, reflect.Map:
		return "object"
	case reflect.Slice:
		return "array"
	default:
		return t.Kind().String()
	}
}
