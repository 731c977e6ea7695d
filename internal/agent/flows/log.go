package flows

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"strings"
	"sync/atomic"

	"github.com/cleatnet/cleat/internal/base/logfile"
)

// flowLog writes the start and the end of each connection as a line of JSON. A slow disk makes it lose lines, and delays nothing else.
type flowLog struct {
	file     logfile.Log
	recorder *recorder
	cursor   uint64
	lost     atomic.Uint64
}

// write is a round of the job flows-log.
func (l *flowLog) write(context.Context) (err error) {
	l.recorder.mu.Lock()
	records, lost := l.recorder.eventsAfter(l.cursor)
	l.cursor = l.recorder.cursor
	l.recorder.mu.Unlock()
	if l.lost.Add(lost); len(records) == 0 {
		return nil
	}
	var lines strings.Builder
	for _, record := range records {
		record.FromLabels, record.ToLabels = nil, nil
		_ = json.NewEncoder(&lines).Encode(record) // Nothing in it can fail to encode.
	}
	if l.file.MaxMegabytes, l.file.MaxBackups = 20, 4; l.file.Path == "-" {
		_, err = os.Stdout.WriteString(lines.String())
	} else {
		err = l.file.Append(strings.TrimSuffix(lines.String(), "\n"))
	}
	if err != nil {
		l.lost.Add(uint64(len(records)))
		return fmt.Errorf("write the flows to %s: %w", l.file.Path, err)
	}
	return nil
}
