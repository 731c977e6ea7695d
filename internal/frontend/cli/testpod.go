package cli

import (
	"encoding/json"
	"fmt"
	"os/signal"

	"github.com/spf13/cobra"
	"golang.org/x/sys/unix"

	"github.com/cleatnet/cleat/internal/agentapi/query"
	"github.com/cleatnet/cleat/internal/frontend/testpod"
)

func testPodCommand() *cobra.Command {
	return &cobra.Command{
		Use: query.TestPodCommand + " serve|send", Short: "Run in a pod of `kubectl cleat test`", Hidden: true,
		ValidArgs: []string{"serve", "send"}, Args: cobra.MatchAll(cobra.ExactArgs(1), cobra.OnlyValidArgs),
		RunE: func(cmd *cobra.Command, args []string) error {
			ctx, stop := signal.NotifyContext(cmd.Context(), unix.SIGINT, unix.SIGTERM)
			defer stop()
			if args[0] == "serve" {
				return testpod.Serve(ctx)
			}
			var attempts []query.Attempt
			if err := json.NewDecoder(cmd.InOrStdin()).Decode(&attempts); err != nil {
				return fmt.Errorf("read the attempts: %w", err)
			}
			return json.NewEncoder(cmd.OutOrStdout()).Encode(query.Answer[[]query.Outcome]{Body: testpod.Send(ctx, attempts)})
		},
	}
}
