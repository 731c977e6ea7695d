GO ?= go
LINT_VERSION := v2.15.0
LINT := .cache/golangci-lint-$(LINT_VERSION)/golangci-lint
export CGO_ENABLED := 0
# As for the programs, so that tests and linters find their dependencies compiled.
export GOFLAGS += -trimpath
# kubectl-cleat links the types of every API of Kubernetes, and uses a few. Optimising them is wasted time. scripts/conformance.sh
# has the same flags, so that they are compiled once.
GOFLAGS += $(foreach packages,k8s.io/api k8s.io/client-go/kubernetes,'-gcflags=$(packages)/...=-N -l -dwarf=false')

BIN := bin
ARCHES ?= amd64 arm64
# The workstations that `make dist` builds kubectl-cleat for, and where its krew manifest says that the files are.
SYSTEMS ?= linux darwin windows
RELEASE_URL ?= https://cleat.invalid/releases
# Source that lies in another project's repository has no commit.
COMMIT ?= $(if $(wildcard .git),$(shell git describe --always --dirty --abbrev=12 --exclude='*'))

# The chart's defaults. No registry can have this host.
IMAGE_NAME ?= cleat.invalid/cleat
IMAGE_TAG ?= $(shell sed -n 's/^appVersion: //p' deploy/chart/Chart.yaml)

# The tests make namespaces, which takes root.
ROOT := $(if $(filter 0,$(shell id -u)),,sudo env "PATH=$$PATH:/usr/sbin:/sbin" CGO_ENABLED=0 "GOFLAGS=$(GOFLAGS)" "GOPROXY=$$($(GO) env GOPROXY)")

.PHONY: build programs kubectl-cleat image dist manifests demo test test-vm soak fuzz lint e2e e2e-tools conformance-programs bench packages clean

# gRPC's tracing would bring text/template, and with it every unused method: 5 MB of the agent's memory.
BUILD = $(GO) build -trimpath -tags grpcnotrace -ldflags='-s -w -X github.com/cleatnet/cleat/internal/base/release.commit=$(COMMIT)' -o $(BIN)/

build: programs kubectl-cleat

# What runs on a node.
programs:
	$(BUILD) ./cmd/cleat ./cmd/cleatd

# kubectl runs the second name to complete the plugin's arguments.
kubectl-cleat:
	$(BUILD) ./cmd/kubectl-cleat
	ln -sf kubectl-cleat $(BIN)/kubectl_complete-cleat

# GOARCH is for the programs, not for the tool that packs them.
image: programs
	GOARCH= $(GO) run ./deploy/image -name $(IMAGE_NAME):$(IMAGE_TAG) -o dist/cleat-image.tar $(BIN)/cleat $(BIN)/cleatd

dist: build
	for arch in $(ARCHES); do $(MAKE) programs GOARCH=$$arch BIN=bin/$$arch || exit; done
	for system in $(SYSTEMS); do for arch in $(ARCHES); do $(MAKE) kubectl-cleat GOOS=$$system GOARCH=$$arch BIN=bin/$$system-$$arch || exit; done; done
	GO=$(GO) SYSTEMS="$(SYSTEMS)" RELEASE_URL=$(RELEASE_URL) scripts/dist.sh $(IMAGE_NAME):$(IMAGE_TAG) $(ARCHES)

manifests:
	scripts/manifests.sh

demo: programs
	$(GO) run ./demo bin/cleat

packages:
	scripts/packages.sh

test: packages
	$(ROOT) env TEST_LOG=$(TEST_LOG) scripts/test.sh $(ARGS)

test-vm: e2e-tools
	scripts/packages.sh vm
	scripts/test-vm.sh $(ARGS)

# Not through scripts/test.sh, which has a time limit and holds back all output until the end.
soak: packages
	$(ROOT) $(GO) test ./test/hosts -count=1 -timeout 0 -all
	$(ROOT) $(GO) test ./test/recovery -count=1 -timeout 0 -all
	$(ROOT) $(GO) test ./test/torture -count=1 -timeout 0 -v -run RandomHistories -operations 100000 -length 250 -hosts 6 -failures 20 -flat $(ARGS)

fuzz:
	scripts/fuzz.sh $(ARGS)

# grpcnotrace is the programs' tag, so that gRPC and its users are compiled once.
lint: $(LINT)
	@unformatted=$$(gofmt -l $$($(GO) list -tags e2e,vm -f '{{.Dir}}' ./...) test/conformance); test -z "$$unformatted" || { echo "Run gofmt on: $$unformatted"; exit 1; }
	$(GO) vet -tags e2e,vm,grpcnotrace ./...
	$(LINT) run
	scripts/conformance.sh $(GO) vet ./...
	scripts/conformance.sh $(abspath $(LINT)) run

$(LINT):
	GOBIN=$(abspath $(dir $@)) $(GO) install -ldflags='-s -w' github.com/golangci/golangci-lint/v2/cmd/golangci-lint@$(LINT_VERSION)

e2e-tools:
	$(ROOT) env E2E_OPTIONAL=$(E2E_OPTIONAL) scripts/e2e.sh --install

# The tests of test/conformance, the definition that they install, and the program that their pods run, with its image's name.
conformance-programs:
	$(GO) build -ldflags='-s -w' -o bin/conformance/ ./test/bed/agnhost
	scripts/conformance.sh $(GO) test -c -vet=off -ldflags='-s -w' -o $(abspath bin/conformance)/
	module=$$(scripts/conformance.sh $(GO) list -m -f '{{.Dir}}' sigs.k8s.io/network-policy-api) && \
		install -m 644 "$$module"/config/crd/experimental/*_clusternetworkpolicies.yaml bin/conformance/crd.yaml && \
		awk '$$1 == "image:" {print $$2; exit}' "$$module"/conformance/base/manifests.yaml >bin/conformance/agnhost.image

e2e: image kubectl-cleat packages conformance-programs
	$(ROOT) env E2E_OPTIONAL=$(E2E_OPTIONAL) E2E_CALICO=$(E2E_CALICO) "E2E_CONFORMANCE=$$E2E_CONFORMANCE" scripts/e2e.sh $(ARGS)

bench: build image packages
	$(ROOT) scripts/bench.sh $(ARGS)

clean:
	rm -rf bin dist .cache
