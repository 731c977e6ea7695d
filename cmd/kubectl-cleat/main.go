// Kubectl-cleat is the plugin `kubectl cleat`, which runs a cluster's network from a workstation.
package main

import (
	"os"

	_ "k8s.io/client-go/plugin/pkg/client/auth/oidc" // kubectl has this way to log in too.

	"github.com/cleatnet/cleat/internal/frontend/kubectl"
)

func main() { os.Exit(kubectl.Main(os.Args)) }
