package plugin

import (
	"cmp"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/cleatnet/cleat/internal/base/logfile"
	"github.com/cleatnet/cleat/internal/cluster/multinet"
)

// logger writes the log that the keys of Multus, Calico or Whereabouts ask for, beside Cleat's own events. The zero
// value writes nothing.
type logger struct {
	level    logLevel
	toStderr bool
	file     logfile.Log
}

type logLevel int

const (
	logNothing logLevel = iota
	logErrors
	logVerbose
	logDebug
)

var logLevels = []string{logNothing: "panic", logErrors: "error", logVerbose: "verbose", logDebug: "debug"}

func (l logger) print(level logLevel, format string, args ...any) {
	if level > l.level {
		return
	}
	// Quoting keeps a user's text from starting a line of its own.
	text := strconv.Quote(fmt.Sprintf(format, args...))
	line := fmt.Sprintf("%s [%s] %s",
		time.Now().Format(time.RFC3339), logLevels[level], strings.ReplaceAll(text[1:len(text)-1], `\"`, `"`))
	if l.toStderr {
		fmt.Fprintln(os.Stderr, line)
	}
	if l.file.Path != "" {
		_ = l.file.Append(line) // No pod fails for its log.
	}
}

type multusLogKeys struct {
	LogLevel    string `json:"logLevel"`
	LogFile     string `json:"logFile"`
	LogToStderr *bool  `json:"logToStderr"`
	LogOptions  struct {
		MaxAge     *int  `json:"maxAge"`
		MaxSize    int   `json:"maxSize"`
		MaxBackups *int  `json:"maxBackups"`
		Compress   *bool `json:"compress"`
	} `json:"logOptions"`
}

func (k multusLogKeys) validate() error {
	const most = 1 << 20
	return cmp.Or(validateRange("logOptions.maxSize", k.LogOptions.MaxSize, 0, most),
		validateRange("logOptions.maxAge", *cmp.Or(k.LogOptions.MaxAge, new(0)), 0, most),
		validateRange("logOptions.maxBackups", *cmp.Or(k.LogOptions.MaxBackups, new(0)), 0, most))
}

// logger takes an unknown level for "error", since Multus only complains of one.
func (k multusLogKeys) logger() logger {
	options, level := k.LogOptions, slices.Index(logLevels, strings.ToLower(cmp.Or(k.LogLevel, "panic")))
	if level < 0 {
		level = int(logErrors)
	}
	return logger{level: logLevel(level), toStderr: *cmp.Or(k.LogToStderr, new(true)), file: logfile.Log{
		Path: multinet.HostPath(k.LogFile), MaxMegabytes: cmp.Or(max(options.MaxSize, 0), 100),
		MaxDays: *cmp.Or(options.MaxAge, new(5)), MaxBackups: *cmp.Or(options.MaxBackups, new(5)),
		Compress: *cmp.Or(options.Compress, new(true)),
	}}
}

type calicoLogKeys struct {
	LogLevel        string `json:"log_level"`
	LogFilePath     string `json:"log_file_path"`
	LogFileMaxSize  int    `json:"log_file_max_size"`
	LogFileMaxAge   int    `json:"log_file_max_age"`
	LogFileMaxCount int    `json:"log_file_max_count"`
}

func (k calicoLogKeys) logger() logger {
	level := cmp.Or(map[string]logLevel{"info": logVerbose, "debug": logDebug}[strings.ToLower(k.LogLevel)], logErrors)
	return logger{level: level, file: logfile.Log{
		Path: k.LogFilePath, MaxMegabytes: cmp.Or(min(max(k.LogFileMaxSize, 0), 1<<20), 100),
		MaxDays: cmp.Or(k.LogFileMaxAge, 30), MaxBackups: cmp.Or(k.LogFileMaxCount, 10),
	}}
}
