import java.io.File;
import java.util.Comparator;
import java.util.List;
import org.apache.flink.api.common.functions.RichMapFunction;
import org.apache.flink.api.java.ExecutionEnvironment;
import org.apache.flink.api.java.tuple.Tuple2;
import org.apache.flink.configuration.Configuration;

/** `FlinkJob FOLDER` sums the even and the odd numbers below 1000, once the test has made FOLDER/go. */
public class FlinkJob extends RichMapFunction<Long, Tuple2<Long, Long>> {
  private String folder;

  public static void main(String[] arguments) throws Exception {
    FlinkJob byParity = new FlinkJob();
    byParity.folder = arguments[0];
    ExecutionEnvironment flink = ExecutionEnvironment.getExecutionEnvironment();
    List<Tuple2<Long, Long>> sums = flink.generateSequence(0, 999).map(byParity).groupBy(0).sum(1).collect();
    sums.sort(Comparator.comparing(it -> it.f0));
    System.out.println("sums " + sums);
  }

  /** Leaves a file for each attempt of each subtask, so that the test knows how far the job has got. */
  @Override
  public void open(Configuration ignored) throws Exception {
    new File(folder, getRuntimeContext().getAttemptNumber() + "." + getRuntimeContext().getIndexOfThisSubtask())
        .createNewFile();
    while (!new File(folder, "go").exists()) Thread.sleep(100);
  }

  @Override
  public Tuple2<Long, Long> map(Long number) {
    return Tuple2.of(number % 2, number);
  }
}
