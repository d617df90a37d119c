"""A PySpark application. It runs a job for each line of the file that it is given, and prints the results."""

import sys
from operator import add
from pathlib import Path

from pyspark import SparkContext

with SparkContext() as spark, Path(sys.argv[1]).open() as lines:
    for _ in lines:
        sums = spark.parallelize(range(1000), 4).map(lambda it: (it % 2, it)).reduceByKey(add).collect()
        print("sums", sorted(sums), flush=True)
