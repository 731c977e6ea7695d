// Package cni holds the protocol's errors and results in precise types.
package cni

import (
	"errors"
	"fmt"
	"slices"

	"github.com/containernetworking/cni/pkg/types"

	"github.com/cleatnet/cleat/internal/base/filelock"
)

// Code is a CNI error code.
type Code uint

// The specification's codes, then Cleat's own.
const (
	IncompatibleVersion = Code(types.ErrIncompatibleCNIVersion)
	UnsupportedField    = Code(types.ErrUnsupportedField)
	UnknownContainer    = Code(types.ErrUnknownContainer)
	InvalidEnvironment  = Code(types.ErrInvalidEnvironmentVariables)
	IOFailure           = Code(types.ErrIOFailure)
	DecodingFailure     = Code(types.ErrDecodingFailure)
	InvalidConfig       = Code(types.ErrInvalidNetworkConfig)
	InvalidNetns        = Code(types.ErrInvalidNetNS)
	TryAgainLater       = Code(types.ErrTryAgainLater)
	Internal            = Code(types.ErrInternal)

	NotAvailable Code = 50
	Degraded     Code = 51

	PortTaken Code = 100
	NoAddress Code = 101
)

// BlamesInput reports whether the code means that the call's own input is invalid, so that a retry cannot succeed.
func (c Code) BlamesInput() bool {
	return slices.Contains([]Code{IncompatibleVersion, UnsupportedField, InvalidEnvironment, DecodingFailure, InvalidConfig}, c)
}

type codedError struct {
	code Code
	error
}

func (e codedError) Unwrap() error { return e.error }

// Errorf is fmt.Errorf for an error that reaches the runtime with this code.
func (c Code) Errorf(format string, args ...any) error {
	return codedError{c, fmt.Errorf(format, args...)}
}

// CodeOf returns the outermost code in err's chain, or Internal if it has none.
// The errors of file locks, which know nothing of CNI, get their codes here.
func CodeOf(err error) Code {
	if code, ok := firstCode(err); ok {
		return code
	}
	return Internal
}

// HasCode reports whether err or an error that it wraps has a code, even if CodeOf returns another.
func HasCode(err error, code Code) bool {
	coded, found := errors.AsType[codedError](err)
	return found && (coded.code == code || HasCode(coded.error, code))
}

// firstCode searches in the order of errors.As, which can look for only one type.
//
//nolint:errorlint // This is the walk itself, so each level is compared directly.
func firstCode(err error) (Code, bool) {
	switch err {
	case filelock.ErrTimeout:
		return TryAgainLater, true
	case filelock.ErrOpen:
		return IOFailure, true
	}
	switch err := err.(type) {
	case codedError:
		return err.code, true
	case interface{ Unwrap() error }:
		return firstCode(err.Unwrap())
	case interface{ Unwrap() []error }:
		for _, wrapped := range err.Unwrap() {
			if code, ok := firstCode(wrapped); ok {
				return code, true
			}
		}
	}
	return 0, false
}
