package org.apache.mesos;

import java.util.Comparator;

/** There is no library to load. The version is the one that offerd's daemons report. */
public class MesosNativeLibrary {
  public static final String VERSION = "1.11.0";

  public static void load() {}

  public static void load(String path) {}

  public static Version version() {
    return new Version(1, 11, 0);
  }

  public static class Version implements Comparable<Version> {
    private static final Comparator<Version> ORDER = Comparator.<Version>comparingLong(it -> it.major)
        .thenComparingLong(it -> it.minor)
        .thenComparingLong(it -> it.patch);

    public final long major;
    public final long minor;
    public final long patch;

    public Version(long major) {
      this(major, 0);
    }

    public Version(long major, long minor) {
      this(major, minor, 0);
    }

    public Version(long major, long minor, long patch) {
      if (major < 0 || minor < 0 || patch < 0) {
        throw new IllegalArgumentException("A version has no negative numbers");
      }
      this.major = major;
      this.minor = minor;
      this.patch = patch;
    }

    @Override
    public int compareTo(Version other) {
      return ORDER.compare(this, other);
    }

    public boolean equals(Version other) {
      return other != null && compareTo(other) == 0;
    }

    public boolean before(Version other) {
      return compareTo(other) < 0;
    }

    public boolean after(Version other) {
      return compareTo(other) > 0;
    }
  }
}
