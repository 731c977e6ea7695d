package ledger

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"time"

	"golang.org/x/sys/unix"
)

// A plugin ends too soon to serve metrics. So it appends a line for each call to a file in RunDir, which the agent
// empties. Only the agent makes that file, so a host that serves no metrics keeps none. The event log would not do: it
// omits the calls that change nothing, and its lines are written before a call ends.

const (
	callsFile = "calls"
	// maxCallsBytes bounds the file while the agent is down. That is some 40,000 calls.
	maxCallsBytes = 1 << 20
)

// Cause is the kind of a call's failure.
type Cause string

// The causes.
const (
	CauseNoAddress     Cause = "no_address"
	CausePortTaken     Cause = "port_taken"
	CauseAgent         Cause = "agent"
	CauseAPIServer     Cause = "api_server"
	CauseTimeout       Cause = "timeout"
	CauseNotReady      Cause = "not_ready"
	CauseConfiguration Cause = "configuration"
	CauseNamespace     Cause = "namespace"
	CauseFiles         Cause = "files"
	CauseThirdParty    Cause = "third_party"
	CauseOther         Cause = "other"
)

// Causes lists them all.
var Causes = []Cause{
	CauseNoAddress, CausePortTaken, CauseAgent, CauseAPIServer, CauseTimeout, CauseNotReady,
	CauseConfiguration, CauseNamespace, CauseFiles, CauseThirdParty, CauseOther,
}

// Call is one ADD or DEL that a plugin has answered.
type Call struct {
	Verb, Plugin string
	Took         time.Duration
	// Cause is empty if the call succeeded.
	Cause Cause
}

func (l *Ledger) callsPath() string { return filepath.Join(l.RunDir, callsFile) }

// CountCall leaves a call for the agent to count. It takes no lock and reports nothing, since a metric must neither delay
// nor fail a call.
func (l *Ledger) CountCall(call Call) {
	file, err := unix.Open(l.callsPath(), unix.O_WRONLY|unix.O_APPEND|unix.O_CLOEXEC, 0)
	if err != nil {
		return
	}
	defer unix.Close(file)
	if stat := new(unix.Stat_t); unix.Fstat(file, stat) == nil && stat.Size < maxCallsBytes {
		_, _ = unix.Write(file, fmt.Appendf(nil, "%s %s %d %s\n", call.Verb, call.Plugin, call.Took.Microseconds(), call.Cause))
	}
}

// CallReader takes the calls that plugins have left, each once. It is not safe for concurrent use.
type CallReader struct {
	ledger *Ledger
	line   *regexp.Regexp
	// replaced is the file that the last Take has replaced. A plugin that had opened it by then may have written to it since.
	replaced *os.File
	// partial is the start of a line that was being written to that file.
	partial []byte
}

// NewCallReader returns a reader. It changes no file.
func (l *Ledger) NewCallReader() *CallReader {
	return &CallReader{ledger: l, line: regexp.MustCompile(`^(ADD|DEL) ([a-z-]{1,20}) (\d{1,12}) ([a-z_]{0,20})\n$`)}
}

// Take returns the calls that no reader has taken yet, and leaves an empty file for the next. It skips corrupt lines.
func (r *CallReader) Take() (calls []Call, _ error) {
	calls = r.readReplaced()
	r.Close()
	path := r.ledger.callsPath()
	file, err := os.OpenFile(path, os.O_RDONLY|os.O_CREATE, 0o600)
	if err != nil {
		return calls, fmt.Errorf("read the plugins' calls: %w", err)
	} else if info, err := file.Stat(); err != nil || info.Size() == 0 {
		return calls, errors.Join(err, file.Close())
	}
	// Truncating the file would lose a line that came just after it was read.
	if err = os.WriteFile(path+draftSuffix, nil, 0o600); err == nil {
		err = os.Rename(path+draftSuffix, path)
	}
	if err != nil {
		return calls, errors.Join(fmt.Errorf("empty the file of the plugins' calls: %w", err), file.Close())
	}
	r.replaced = file
	return append(calls, r.readReplaced()...), nil
}

func (r *CallReader) readReplaced() (calls []Call) {
	if r.replaced == nil {
		return nil
	}
	text, _ := io.ReadAll(io.LimitReader(r.replaced, 2*maxCallsBytes)) // What could be read still counts.
	text = append(r.partial, text...)
	r.partial = bytes.Clone(text[bytes.LastIndexByte(text, '\n')+1:])
	for line := range bytes.Lines(text) {
		if fields := r.line.FindStringSubmatch(string(line)); fields != nil {
			micros, _ := strconv.ParseInt(fields[3], 10, 64) // The pattern allows only a number.
			calls = append(calls, Call{fields[1], fields[2], time.Duration(micros) * time.Microsecond, Cause(fields[4])})
		}
	}
	return calls
}

// Close releases the reader's file. The reader can be used again.
func (r *CallReader) Close() {
	if r.replaced != nil {
		_ = r.replaced.Close()
	}
	r.replaced, r.partial = nil, nil
}
