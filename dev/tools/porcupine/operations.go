package main

import (
	"slices"

	"github.com/anishathalye/porcupine"
)

// What a store declares, and the faults that this covers.
var covered = map[string][]string{
	"connection_reset": {"drop_replies", "reset"},
	"restart":          {"restart"},
	"failover":         {"kill_leader", "freeze_leader", "thaw_leader", "isolate_leader", "deafen_leader"},
}

// leaveOutExposed drops the guards that were valid around a fault under which the store promises no
// exclusion, with the other guards of the same ticket. It returns their number.
func (h *history) leaveOutExposed(declared []string, ttl int64) int {
	exposed := map[uint64]bool{}
	for _, f := range h.faults {
		if !slices.ContainsFunc(declared, func(name string) bool { return slices.Contains(covered[name], f.Kind) }) {
			continue
		}
		for _, g := range h.guards {
			from, until := g.granted, g.lastHeld
			if first := h.guards[g.first()]; first != nil {
				from = first.granted
			}
			if g.isSlotDone {
				// Its mark may not have reached a replica yet.
				until += ttl
			}
			if (f.Worker == nil || *f.Worker == g.worker) && from <= f.by+ttl/8 && until >= f.Since {
				exposed[g.first()] = true
			}
		}
	}
	before := len(h.guards)
	for id, g := range h.guards {
		if exposed[g.first()] {
			delete(h.guards, id)
		}
	}
	return before - len(h.guards)
}

// operationsByLock gives each guard an acquire, some time between its request and its return, and a
// release. A lease can end by itself, so that is any time after the guard was last seen to be held.
func (h *history) operationsByLock() map[string][]porcupine.Operation {
	wasResumed := map[uint64]bool{}
	for _, g := range h.guards {
		if g.style.Resumed != nil {
			wasResumed[g.first()] = true
		}
	}
	locks := map[string][]porcupine.Operation{}
	for _, g := range h.guards {
		for name, token := range g.tokens {
			add := func(verb verb, from, until int64) {
				operation := porcupine.Operation{Input: step{verb, g, token}, Call: from, Return: until}
				locks[name] = append(locks[name], operation)
			}
			if g.style.Resumed != nil {
				add(resume, max(g.asked, h.lastHeld(g.first())), g.granted)
			} else {
				add(acquire, g.asked, g.granted)
			}
			// Each of a guard's operations begins after the one before it has ended.
			if g.downgrading != 0 {
				add(downgrade, g.downgrading, g.lastHeld)
			}
			if !wasResumed[g.id] {
				add(release, g.lastHeld+1, h.end+1)
			}
		}
	}
	return locks
}

func (h *history) lastHeld(id uint64) int64 {
	if g := h.guards[id]; g != nil {
		return g.lastHeld
	}
	return 0
}
