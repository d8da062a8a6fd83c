"""The arithmetic and the parsers that the report rests on."""

import math
import unittest

from .client import Reply
from .dns import parse_dnsperf
from .http3 import check_first_reply, count_replies
from .load import Load, is_echoed, parse_h2load, parse_wrk
from .processes import BenchError
from .report import cpu_summary, targets
from .results import Result
from .stats import Spread, paired_ratio, quantile, spread

H2LOAD = """
finished in 500.00ms, 200.00 req/s, 220.10KB/s
requests: 100 total, 100 started, 100 done, {0} succeeded, {1} failed, 0 errored, 0 timeout
status codes: {0} 2xx, 0 3xx, 0 4xx, {1} 5xx
traffic: 110.05KB (112690) total, 8.20KB (8400) headers (space savings 40.00%), 100KB ({2}) data
"""

DNSPERF = """
  Queries sent:         100
  Response codes:       {0}
  Average packet size:  request 32, response {1}
  Run time (s):         2.000000
"""

GTLSCLIENT = """
cry remote transport_parameters initial_max_streams_bidi={0}
Negotiated cipher suite is AES-128-GCM
Negotiated ALPN is h3
http: stream 0x0 [:status: {1}]
http: stream 0x0 [content-length: 1024]
"""


class Statistics(unittest.TestCase):
    def test_quantiles_interpolate(self) -> None:
        self.assertEqual(spread([4, 1, 3, 2]), Spread(1.75, 2.5, 3.25))
        self.assertEqual(quantile(range(101), 0.99), 99)

    def test_rounds_without_a_value_are_left_out(self) -> None:
        self.assertEqual(spread([math.nan, 7]), Spread(7, 7, 7))
        self.assertIsNone(paired_ratio([1], [0]))
        self.assertIsNone(paired_ratio([1], []))

    def test_a_slow_round_cancels_out(self) -> None:
        self.assertEqual(paired_ratio([2, 200, 4], [1, 100, 2]), Spread(2, 2, 2))

    def test_a_target_is_judged_by_the_median(self) -> None:
        for costs, verdict in [([7, 8, 90], "met"), ([1, 10, 11], "**missed**")]:
            rounds = {"tagway": [{"cpu_us": float(cost)} for cost in costs]}
            result = Result(rounds | {"nginx": [{"cpu_us": 10.0}] * 3})
            self.assertEqual([row[-1] for row in targets({"1k": result})], [verdict])

    def test_tagway_is_paired_with_nginx_and_haproxy(self) -> None:
        costs = {"tagway": [8.0, 80.0], "nginx": [10.0, 100.0], "haproxy": [4.0, 40.0]}
        results = {"upload": Result({p: [{"cpu_us": c} for c in costs[p]] for p in costs})}
        self.assertIn("| 0.80 | 2.00 | 0.40 | - | - | 55.0 |", cpu_summary(results) or "")
        self.assertEqual([row[-1] for row in targets(results)], ["met", "**missed**"])

    def test_http3_is_judged_beside_traefik_and_caddy(self) -> None:
        costs = {"tagway": 5.0, "traefik": 4.0, "caddy": 10.0}
        result = Result({proxy: [{"cpu_us": cost}] for proxy, cost in costs.items()})
        self.assertEqual([row[-1] for row in targets({"http3": result})], ["**missed**", "met"])


class Parsers(unittest.TestCase):
    def test_wrk_may_stop_within_a_reply(self) -> None:
        self.assertEqual(parse_wrk("summary\t100\t100500\t2000000\t0\t0", 1000), Load(100, 2, 0))

    def test_wrk_failures_count(self) -> None:
        self.assertEqual(parse_wrk("summary\t100\t100000\t1\t2\t3", 1000).failed, 5)
        self.assertEqual(parse_wrk("summary\t100\t99999\t1\t0\t0", 1000).failed, 1)

    def test_h2load(self) -> None:
        self.assertEqual(parse_h2load(H2LOAD.format(100, 0, 102400), 1024, 0), Load(100, 0.5, 0))

    def test_h2load_failures_count(self) -> None:
        self.assertEqual(parse_h2load(H2LOAD.format(97, 3, 99400), 1024, 0).failed, 3)
        self.assertEqual(parse_h2load(H2LOAD.format(100, 0, 51200), 1024, 0).failed, 50)

    def test_a_call_needs_its_message_and_then_a_good_trailer(self) -> None:
        head, trailer = "recv (stream_id=1) :status: 200\n", "recv (stream_id=1) grpc-status: {}\n"
        self.assertTrue(is_echoed(head + "message" + trailer.format(0), "message"))
        for rest in ["message", "message" + trailer.format(14), trailer.format(0)]:
            self.assertFalse(is_echoed(head + rest, "message"))

    def test_http3_failures_show_by_their_missing_bodies(self) -> None:
        self.assertEqual(count_replies([102400, 102400], 100, 1024, 2), Load(200, 2, 0))
        three_errors = 97 * 1024 + 3 * len("Bad Gateway")
        self.assertEqual(count_replies([three_errors, 0], 100, 1024, 2), Load(97, 2, 103))

    def test_http3_needs_a_good_status_and_the_same_streams(self) -> None:
        check_first_reply(GTLSCLIENT.format(100, 200), 1024)
        for streams, status in [(100, 502), (250, 200)]:
            with self.assertRaises(BenchError):
                check_first_reply(GTLSCLIENT.format(streams, status), 1024)

    def test_a_query_without_a_good_reply_is_lost(self) -> None:
        for codes, size, answered in [
            ("NOERROR 100 (100.00%)", 48, 100),
            ("NOERROR 90 (94.74%), SERVFAIL 5 (5.26%)", 47, 90),
            ("", 0, 0),
        ]:
            load = parse_dnsperf(DNSPERF.format(codes, size))
            self.assertEqual(load, Load(answered, 2, 100 - answered))

    def test_empty_dns_replies_are_refused(self) -> None:
        with self.assertRaises(BenchError):
            parse_dnsperf(DNSPERF.format("NOERROR 100 (100.00%)", 32))

    def test_other_output_is_refused(self) -> None:
        with self.assertRaises(BenchError):
            parse_wrk("unable to connect", 1000)

    def test_a_reply_ends_with_its_body(self) -> None:
        head = b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\n"
        self.assertIsNone(Reply.parse(head + b"a"))
        self.assertEqual(Reply.parse(head + b"ab"), Reply(head, b"ab"))
