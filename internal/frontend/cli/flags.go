package cli

import (
	"errors"
	"fmt"
	"strconv"
	"strings"

	"github.com/spf13/cobra"
)

// explainSwitch says what a switch takes, in place of the text of Go's parser.
func explainSwitch(_ *cobra.Command, err error) error {
	if cause, ok := errors.AsType[*strconv.NumError](err); ok && cause.Func == "ParseBool" {
		return fmt.Errorf("%swrite true or false", strings.TrimSuffix(err.Error(), cause.Error()))
	}
	return err
}
