package agent

import (
	"errors"
	"flag"
	"fmt"
	"io"
	"net/netip"
	"time"
)

// parseFlags is flags.Parse with the errors of setFlag. It prints nothing, and refuses arguments that are not flags.
func parseFlags(flags *flag.FlagSet, args []string) error {
	// A second set does the parsing, since the help of the first depends on its values' types.
	parser := flag.NewFlagSet(flags.Name(), flag.ContinueOnError)
	parser.SetOutput(io.Discard)
	var refusal error
	flags.VisitAll(func(f *flag.Flag) {
		declare := parser.Func
		if isSwitch(f) {
			declare = parser.BoolFunc
		}
		declare(f.Name, "", func(text string) error {
			refusal = setFlag(flags, f, text)
			return refusal
		})
	})
	switch err := parser.Parse(args); {
	case refusal != nil:
		return refusal
	case err == nil && parser.NArg() > 0:
		return fmt.Errorf("%.80q is not a flag; write a switch's value as --name=false", parser.Arg(0))
	default:
		return err
	}
}

func isSwitch(f *flag.Flag) bool {
	value, ok := f.Value.(interface{ IsBoolFlag() bool })
	return ok && value.IsBoolFlag()
}

// setFlag says what the flag takes, where the standard library would say "parse error".
func setFlag(flags *flag.FlagSet, f *flag.Flag, text string) error {
	err := flags.Set(f.Name, text)
	if err == nil {
		return nil
	} else if form := formOf(f); form != "" {
		err = errors.New("write " + form)
	}
	return fmt.Errorf("%.80q is no value for --%s: %w", text, f.Name, err)
}

// formOf returns "" for a flag that explains itself.
func formOf(f *flag.Flag) string {
	if isSwitch(f) {
		return "true or false"
	} else if value, ok := f.Value.(flag.Getter); ok {
		switch value.Get().(type) {
		case time.Duration:
			return "a duration with its unit, such as 60s, 5m or 24h"
		case int:
			return "a whole number"
		case uint:
			return "a whole number that is not negative"
		case *netip.Addr:
			return "an IP address, with no prefix length"
		}
	}
	return ""
}
