package kubectl

import (
	"archive/tar"
	"cmp"
	"compress/gzip"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"sync"
	"time"

	"github.com/spf13/cobra"

	"github.com/cleatnet/cleat/internal/agentapi/query"
)

func (s *session) bundleCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "bundle [FILE]",
		Short: "Write every node's bug report into one archive",
		Long: `Write a new .tar.gz archive with the cluster's status, and the report of "cleat doctor --bundle" from each node.
With - as the file, it goes to the standard output.

The archive has addresses, and the names of pods and nodes. It has no Secret and no kubeconfig. It withholds
configuration values that Cleat's own plugins do not read, and third-party plugins' error messages.`,
		Args: cobra.MaximumNArgs(1),
	}
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		agents, err := s.agents(cmd.Context())
		if err != nil {
			return err
		}
		path := append(args, time.Now().Format("cleat-cluster-20060102-150405.tar.gz"))[0]
		if path == "-" {
			failures, err := s.writeBundle(cmd.Context(), s.out, agents)
			return cmp.Or(err, s.reportFailures(failures))
		}
		defer s.deferExit()()
		file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
		if err != nil {
			return fmt.Errorf("make the archive: %w", err)
		}
		failures, err := s.writeBundle(cmd.Context(), file, agents)
		if err = errors.Join(err, file.Close()); err != nil {
			return errors.Join(fmt.Errorf("write %s: %w", path, err), os.Remove(path))
		}
		s.notef("Wrote %s", path)
		return s.reportFailures(failures)
	}
	return cmd
}

// writeBundle writes each node's report as it arrives, so that it never holds them all.
func (s *session) writeBundle(ctx context.Context, out io.Writer, agents []agent) (_ []failure, err error) {
	packed := gzip.NewWriter(out)
	archive := tar.NewWriter(packed)
	var writing sync.Mutex
	add := func(name string, data []byte) {
		writing.Lock()
		defer writing.Unlock()
		headerErr := archive.WriteHeader(&tar.Header{Name: "cleat-cluster/" + name, Mode: 0o600, Size: int64(len(data)), ModTime: time.Now()})
		_, writeErr := archive.Write(data)
		err = cmp.Or(err, headerErr, writeErr)
	}
	addJSON := func(name string, value any) {
		data, _ := json.MarshalIndent(value, "", "  ") // Nothing in it can fail to encode.
		add(name, data)
	}
	status, err := s.status(ctx)
	addJSON("status.json", status)
	replies := make([]reply[[]byte], len(agents))
	s.inParallel("Collecting reports", len(agents), func(i int) {
		if replies[i] = askOne[[]byte](ctx, s, agents[i], query.Bundle, nil); len(replies[i].body) > 0 {
			add("nodes/"+agents[i].node+".tar.gz", replies[i].body)
			replies[i].body = nil
		}
	})
	addJSON("unanswered.json", failuresOf(replies))
	return failuresOf(replies), cmp.Or(ctx.Err(), err, archive.Close(), packed.Close())
}
