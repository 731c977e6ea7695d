version: "2"
run:
  build-tags: [e2e, vm, grpcnotrace]
linters:
  # `make lint` runs go vet and gofmt itself.
  disable: [govet]
  enable:
    - depguard
    - errorlint
    - exhaustive
    - gocritic
    - misspell
    - modernize
    - nolintlint
    - revive
    - unconvert
    - unparam
    - usetesting
  settings:
    # Imports point down the layers of docs/design/architecture.md. Each rule names what one layer must not import.
    depguard:
      rules:
        frontend:
          files: ["**/internal/frontend/**", "!$test"]
          deny:
            - pkg: github.com/cleatnet/cleat/internal/agent$
            - pkg: github.com/cleatnet/cleat/internal/agent/
            - pkg: github.com/cleatnet/cleat/internal/testkit
        agent:
          files: ["**/internal/agent/**", "!$test"]
          deny:
            - pkg: github.com/cleatnet/cleat/internal/frontend
            - pkg: github.com/cleatnet/cleat/internal/testkit
        cluster:
          files: ["**/internal/cluster/**", "!$test"]
          deny:
            - pkg: github.com/cleatnet/cleat/internal/frontend
            - pkg: github.com/cleatnet/cleat/internal/agent$
            - pkg: github.com/cleatnet/cleat/internal/agent/
            - pkg: github.com/cleatnet/cleat/internal/policy
            - pkg: github.com/cleatnet/cleat/internal/testkit
        policy:
          files: ["**/internal/policy/**", "!$test"]
          deny:
            - pkg: github.com/cleatnet/cleat/internal/frontend
            - pkg: github.com/cleatnet/cleat/internal/agent$
            - pkg: github.com/cleatnet/cleat/internal/agent/
            - pkg: github.com/cleatnet/cleat/internal/cluster
            - pkg: github.com/cleatnet/cleat/internal/testkit
        engine:
          files: ["**/internal/engine/**", "!$test"]
          deny:
            - pkg: github.com/cleatnet/cleat/internal/frontend
            - pkg: github.com/cleatnet/cleat/internal/agent$
            - pkg: github.com/cleatnet/cleat/internal/agent/
            - pkg: github.com/cleatnet/cleat/internal/cluster
            - pkg: github.com/cleatnet/cleat/internal/policy
            - pkg: github.com/cleatnet/cleat/internal/testkit
        host:
          files: ["**/internal/host/**", "!$test"]
          deny:
            - pkg: github.com/cleatnet/cleat/internal/frontend
            - pkg: github.com/cleatnet/cleat/internal/agent$
            - pkg: github.com/cleatnet/cleat/internal/agent/
            - pkg: github.com/cleatnet/cleat/internal/cluster
            - pkg: github.com/cleatnet/cleat/internal/policy
            - pkg: github.com/cleatnet/cleat/internal/engine
            - pkg: github.com/cleatnet/cleat/internal/testkit
        agentapi:
          files: ["**/internal/agentapi/**", "!$test"]
          deny:
            - pkg: github.com/cleatnet/cleat/internal/frontend
            - pkg: github.com/cleatnet/cleat/internal/agent$
            - pkg: github.com/cleatnet/cleat/internal/agent/
            - pkg: github.com/cleatnet/cleat/internal/cluster
            - pkg: github.com/cleatnet/cleat/internal/policy
            - pkg: github.com/cleatnet/cleat/internal/engine
            - pkg: github.com/cleatnet/cleat/internal/host
            - pkg: github.com/cleatnet/cleat/internal/testkit
        ledger:
          files: ["**/internal/ledger/**", "!$test"]
          deny:
            - pkg: github.com/cleatnet/cleat/internal/frontend
            - pkg: github.com/cleatnet/cleat/internal/agent$
            - pkg: github.com/cleatnet/cleat/internal/agent/
            - pkg: github.com/cleatnet/cleat/internal/cluster
            - pkg: github.com/cleatnet/cleat/internal/policy
            - pkg: github.com/cleatnet/cleat/internal/engine
            - pkg: github.com/cleatnet/cleat/internal/host
            - pkg: github.com/cleatnet/cleat/internal/agentapi
            - pkg: github.com/cleatnet/cleat/internal/testkit
        cni:
          files: ["**/internal/cni/**", "!$test"]
          deny:
            - pkg: github.com/cleatnet/cleat/internal/frontend
            - pkg: github.com/cleatnet/cleat/internal/agent$
            - pkg: github.com/cleatnet/cleat/internal/agent/
            - pkg: github.com/cleatnet/cleat/internal/cluster
            - pkg: github.com/cleatnet/cleat/internal/policy
            - pkg: github.com/cleatnet/cleat/internal/engine
            - pkg: github.com/cleatnet/cleat/internal/host
            - pkg: github.com/cleatnet/cleat/internal/agentapi
            - pkg: github.com/cleatnet/cleat/internal/ledger
            - pkg: github.com/cleatnet/cleat/internal/testkit
        base:
          files: ["**/internal/base/**", "!$test"]
          deny:
            - pkg: github.com/cleatnet/cleat/internal/frontend
            - pkg: github.com/cleatnet/cleat/internal/agent$
            - pkg: github.com/cleatnet/cleat/internal/agent/
            - pkg: github.com/cleatnet/cleat/internal/cluster
            - pkg: github.com/cleatnet/cleat/internal/policy
            - pkg: github.com/cleatnet/cleat/internal/engine
            - pkg: github.com/cleatnet/cleat/internal/host
            - pkg: github.com/cleatnet/cleat/internal/agentapi
            - pkg: github.com/cleatnet/cleat/internal/ledger
            - pkg: github.com/cleatnet/cleat/internal/cni
            - pkg: github.com/cleatnet/cleat/internal/testkit
        # cleat starts several times for each container, and must stay small.
        agent-only:
          files: ["**/internal/**", "**/ocicni/**", "**/cmd/cleat/**", "!$test", "!**/internal/{agent,policy,testkit}/**", "!**/internal/frontend/kubectl/**", "!**/internal/cluster/*.go", "!**/internal/cluster/{calico,etcd,kube,whereabouts}/**"]
          deny:
            - pkg: net/http
            - pkg: k8s.io
            - pkg: go.etcd.io
            - pkg: google.golang.org/grpc
            - pkg: github.com/prometheus
            - pkg: github.com/cleatnet/cleat/internal/agent$
            - pkg: github.com/cleatnet/cleat/internal/agent/
            - pkg: github.com/cleatnet/cleat/internal/cluster$
            - pkg: github.com/cleatnet/cleat/internal/cluster/calico
            - pkg: github.com/cleatnet/cleat/internal/cluster/etcd
            - pkg: github.com/cleatnet/cleat/internal/cluster/kube
            - pkg: github.com/cleatnet/cleat/internal/cluster/whereabouts
            - pkg: github.com/cleatnet/cleat/internal/policy
    exhaustive:
      default-signifies-exhaustive: true
    errcheck:
      # What is written through these is checked at Flush or Close, or goes to the terminal.
      exclude-functions: [fmt.Fprint, fmt.Fprintf, fmt.Fprintln]
  exclusions:
    presets: [std-error-handling]
