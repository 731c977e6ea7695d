// Package preflight is `cleatd --preflight`. It says whether Cleat may become a Kubernetes cluster's network, and with
// --calico what would differ from Calico. It only reads.
package preflight

import (
	"context"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"time"

	"github.com/cleatnet/cleat/internal/agent"
	"github.com/cleatnet/cleat/internal/cluster/kube"
	"github.com/cleatnet/cleat/internal/cni"
	"github.com/cleatnet/cleat/internal/engine/cniconf"
	"github.com/cleatnet/cleat/internal/host/install"
)

type feature struct {
	examine cniconf.Examiner
	checks  []KindCheck
}

// New returns the feature. It needs examine to find the keys of Calico's conflist that Cleat's plugins refuse.
// checks are those of the kinds that other features read.
func New(examine cniconf.Examiner, checks ...KindCheck) agent.Feature {
	return &feature{examine: examine, checks: checks}
}

func (f *feature) Flags(flags *agent.Flags) {
	flags.Command("preflight", "only check that Cleat may become this Kubernetes cluster's network; with --calico, list what would differ",
		func(ctx context.Context) error { return f.run(ctx, flags.Options) })
}

// Setup has a running agent warn of the FelixConfiguration keys that it does not follow, which may be set at any time.
func (f *feature) Setup(a *agent.Agent) error {
	if !a.Options.JoinsCalico() {
		return nil
	}
	kubernetes, err := a.Kubernetes()
	if err != nil {
		return err
	}
	var logged map[finding]bool
	job := a.AddJob(&agent.Job{Name: "felix-settings", Every: time.Hour, Round: func(context.Context) error {
		var now report
		for _, config := range kubernetes.Calico.Felix.All() {
			now.felixConfiguration(config)
		}
		before := logged
		logged = map[finding]bool{}
		for _, one := range now.findings {
			if logged[one] = true; !before[one] && one.level != unused {
				slog.Warn(one.text, "object", one.object)
			}
		}
		return nil
	}})
	kubernetes.Calico.Felix.OnChange(job.Wake)
	a.AddTask(agent.Task{Run: job.Run})
	return nil
}

func (f *feature) run(ctx context.Context, options *agent.Options) error {
	if err := options.EnterHost(); err != nil {
		return err
	}
	client, err := kube.Connect(options.Access)
	if err != nil {
		return err
	} else if !options.Calico {
		return untilAnswered(ctx, func() error { return kube.ForPlugin(client.RuleOutCalico(ctx)) })
	}
	s := &survey{feature: f, client: client, options: options, node: os.Getenv("NODE_NAME"), takesOver: true}
	if s.node == "" {
		if err := s.run(ctx); err != nil {
			return fmt.Errorf("the check is not complete: %w", err)
		}
		return s.print(os.Stdout)
	}
	// A refusal would keep the agent from a node that has no other, after an upgrade or a reboot.
	plugin := filepath.Join(options.BinDir, "calico")
	if install.IsCleat(plugin) {
		fmt.Println("Cleat has this node already, so there is nothing to check.")
		return nil
	}
	_, err = os.Stat(plugin)
	s.takesOver = err == nil
	if err := untilAnswered(ctx, func() error { return kube.ForPlugin(s.run(ctx)) }); err != nil {
		return err
	}
	return s.print(os.Stdout)
}

// untilAnswered waits for an API server that does not answer, and does not take that as a refusal.
func untilAnswered(ctx context.Context, check func() error) error {
	for {
		err := check()
		if cni.CodeOf(err) != cni.TryAgainLater || ctx.Err() != nil {
			return err
		}
		slog.Warn("waiting", "reason", err)
		time.Sleep(time.Second)
	}
}
