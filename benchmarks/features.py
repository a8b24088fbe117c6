"""Images, quantized KV and two ranks, each beside what users would otherwise run."""

from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks import images, quantized_kv, ranks, report

BENCHMARKS = {
    "screenshots": images.measure_later_turns,
    "resent_images": images.measure_resent_images,
    "kv_perplexity": quantized_kv.measure_perplexity,
    "kv_speed": quantized_kv.measure_decode_speed,
    "ranks": ranks.measure_two_ranks,
}


def main() -> None:
    options, results = report.parse_options(__doc__, BENCHMARKS, has_model_option=False), {}
    for name in options.only:
        with TemporaryDirectory() as temp_path:
            results[name] = list(BENCHMARKS[name](Path(temp_path)))
        report.print_table(name, results[name])
    report.save_results("features", None, results)


if __name__ == "__main__":
    main()
