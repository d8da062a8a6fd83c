// The types of the admin API's documents, as far as the dashboard reads them.
// Only the linter uses this file; it is not served.

interface Status {
  version: string;
  ready: boolean;
  sources: Source[];
}

interface Source {
  name: string;
  loaded: boolean;
  healthy: boolean;
  stale_seconds: number;
  error: string | null;
}

interface Service {
  name: string;
  policy: Policy;
  pools: Pool[];
  draining: DrainingInstance[];
  rollout: Rollout | null;
  traffic: RecentTraffic | null;
}

/** The requests of about the last 10 s. */
interface RecentTraffic {
  requests: number;
  rate: number;
  errors: number;
  errors_by_cause: Record<string, number>;
  p50_ms: number | null;
  p99_ms: number | null;
}

type Phase = "running" | "paused" | "passed" | "promoting" | "promoted" | "failed" | "ended";

interface Rollout {
  service: string;
  phase: Phase;
  live: boolean;
  reason: string;
  /** Counted from 1. */
  step: number;
  steps: number[];
  percent: number;
  seconds: number;
  interval_seconds: number;
  step_requests: number;
  min_requests: number;
  started: string;
  deployment: string | null;
  candidate: Side;
  baseline: Side;
}

interface Side {
  name: string;
  requests: number;
  errors: number;
  p50_ms: number | null;
  p99_ms: number | null;
}

type Role = "live" | "stage" | "last";
type Policy = Record<Role, string | null> & {
  split: Record<string, number> | null;
  maintenance?: { allow: string[]; retry_after_seconds: number };
};

interface Pool {
  name: string;
  percent: number;
  serving: number;
  instances: Instance[];
}

interface Instance {
  id: string;
  short_id: string;
  job: string | null;
  job_version: number | null;
  source: string;
  node: string;
  node_name: string;
  datacenter: string;
  address: string;
  health: "passing" | "warning" | "critical" | "maintenance";
  weight: number;
  serving: boolean;
  ejected: boolean;
  held: boolean;
  stopping: boolean;
  drained: boolean;
  in_flight: number;
  traffic: RecentTraffic | null;
  last_ejection: { cause: string; time: string } | null;
  failing_check: { name: string; output: string } | null;
}

interface DrainingInstance {
  id: string;
  pool: string;
  address: string;
  in_flight: number;
  seconds: number;
}

interface Share {
  service: string;
  name: string;
  percent: number;
}

interface Preview {
  policy: Policy;
  pools: (Share & { serving: number })[];
  ends_rollout: boolean;
  refusal: { message: string; forcible: boolean } | null;
}

interface Route {
  route: string;
  listeners: string[];
  action: string;
  origin: string;
  pools: Share[];
}

interface Problem {
  kind: string;
  service?: string;
  instance?: string;
  message: string;
  since?: string;
}

interface HistoryPage {
  events: HistoryEvent[];
  traffic: Traffic[];
  warnings: string[];
}

interface HistoryEvent {
  time: string;
  event: string;
  /** Empty for an event of the whole replica. */
  service: string;
  message: string;
  state?: string;
  kind?: string;
  action?: string;
  client?: string;
  replica?: string;
}

interface Replica {
  name: string;
  version: string;
  ready: boolean;
  sources: Source[];
  policy_current: boolean;
  policy_known: boolean;
  warnings: string[];
  last_seen: string;
  responding: boolean;
  is_self: boolean;
}

interface Certificate {
  name: string;
  source: string;
  state: "renewing" | "unused" | "expired" | "failing" | "pending" | "expiring" | "valid";
  hosts: string[];
  services: string[];
  serial: string | null;
  expires: string | null;
  renews: string | null;
  renewable: boolean;
  last_error: string | null;
}

interface Explanation {
  url: string;
  listener: string;
  outcome: string;
  causes: string[];
  route: Route | null;
  sticky_pool: string | null;
  near_misses: { route: string; origin: string; listener: string; reason: string }[];
  filters: { name: string; kind: string; guard: boolean; from: string }[];
  pools: Share[];
  instances: { service: string; pool: string; id: string; node: string; address: string; in: boolean; reason: string }[];
}

interface PoolTraffic {
  service: string;
  /** Empty for the requests that reached no pool. */
  pool: string;
  requests: number;
  errors: number;
  p50_ms: number;
  p99_ms: number;
}

interface Traffic {
  time: string;
  seconds: number;
  pools: PoolTraffic[];
}

interface Events {
  hello: { can_write: boolean; by?: string; services?: string[] | null };
  change: { services: string[] | null };
  write: { time: string; action: string; service: string; detail: string; client: string };
  policy: { time: string; service: string; policy: Policy };
  rollout: Rollout & { time: string };
  problem: Problem & { time: string; state: "raised" | "cleared" };
  traffic: Traffic;
}

/** A child of `h`. A string becomes a text node, and a falsy value is left out. */
type Child = Node | string | false | null | undefined | Child[];

/** TypeScript's DOM types lack Trusted Types. */
interface Window {
  trustedTypes?: {
    createPolicy(name: string, rules: { createScriptURL(input: string): string }): { createScriptURL(input: string): string };
  };
}
